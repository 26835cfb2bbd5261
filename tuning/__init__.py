"""Autotuning: finds quicker kernels by measuring them, and keeps what it finds as records."""
