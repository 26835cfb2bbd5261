"""PyTorch models, by way of PyTorch's own ONNX exporter. Importing a module here imports torch."""
