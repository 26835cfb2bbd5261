"""From fused groups to kernels, an entry function and a linked library."""
