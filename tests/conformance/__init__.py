"""Runs the node cases of `onnx.backend.test` through `nnkiln.onnx_backend`."""
