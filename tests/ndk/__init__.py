"""Tests of NNRt's C API."""
