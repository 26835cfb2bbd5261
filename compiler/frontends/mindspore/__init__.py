"""The MindSpore Lite frontend: `.ms` files, read with the `flatbuffers` package."""
