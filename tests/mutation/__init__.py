"""Feeds damaged files to our own readers. Each must end in success or in `nnkiln.Error`."""
