"""The C and CUDA compilers, the linker, the cache, and the processes and files of a build."""
