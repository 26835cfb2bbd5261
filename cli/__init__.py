"""The `nnkiln` command. `calls` does the work and `views` prints it."""
