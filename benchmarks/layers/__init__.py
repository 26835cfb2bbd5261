"""Single layers of every kind and of odd sizes, beside ONNX Runtime."""
