"""From fused groups to kernels, as tuning records say, through the cache."""
