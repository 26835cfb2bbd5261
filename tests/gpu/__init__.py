"""Libraries for accelerators."""
