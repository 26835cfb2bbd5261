"""The back end of `torch.compile`. Importing a module here imports torch."""
