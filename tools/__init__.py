"""`verify`, `bench`, `profile` and `inspect`. They import TVM only to compile."""
