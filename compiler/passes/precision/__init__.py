"""Computes the matmuls and convolutions of a float32 model in fewer bits, on a CPU."""
