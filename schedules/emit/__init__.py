"""What every schedule writes its kernels with. A GPU's thread uses it with one lane."""
