"""Schedules for GPUs. CUDA and OpenCL share them."""
