"""Speed on a GPU. `build` runs where nnkiln is installed, and `run` where the GPU is."""
