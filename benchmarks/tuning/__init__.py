"""What tuning gains, and how quickly: `python -m benchmarks.tuning`."""
