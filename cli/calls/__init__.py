"""The Python call behind each command. Nothing here prints, and TVM is imported only to compile."""
