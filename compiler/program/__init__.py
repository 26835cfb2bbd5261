"""The host program: the order of kernel calls, their buffers, and the memory plan."""
