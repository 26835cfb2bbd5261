"""Loading and running compiled libraries. Imports only NumPy."""
