"""Stores one of each kind of file in the working folder, with the nnkiln in the folder given."""

import sys
from pathlib import Path

import nnkiln
from nnkiln import nnrt

assert nnkiln.__file__.startswith(sys.argv[1])

nnkiln.compile("plain.onnx", "plain.so")

b = nnkiln.Builder()
b.output(b.pow(b.input("x", "float32", ("batch", 2)), 2.0), name="y")
Path("cache").mkdir()
compilation = nnrt.Compilation(b, cache_dir="cache", cache_version=3).build()
Path("compilation.bin").write_bytes(compilation.to_bytes())

if hasattr(nnkiln, "tune"):  # which came with shapes that depend on data
    nnkiln.compile("selecting.onnx", "selecting.so")
    nnkiln.tune("plain.onnx", "plain.jsonl", seconds=8, threads=1)
    nnkiln.tune("convolution.onnx", "convolution.jsonl", seconds=8, threads=1)
