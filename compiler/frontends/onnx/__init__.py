"""The ONNX frontend. `importer.import_onnx` is its entry point."""
