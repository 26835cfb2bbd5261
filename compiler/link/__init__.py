"""Turns a program and its kernels into C tables, a header and a linked library."""
