"""ONNX Runtime's Python API. `public/onnxruntime.py` gathers it as `nnkiln.onnxruntime`."""
