"""NNRt's C API: the sources of its two libraries, their build, and the compiler that they call."""
