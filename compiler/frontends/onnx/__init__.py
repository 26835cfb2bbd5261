"""The ONNX frontend. `importer.import_model` is its entry point."""
