"""Target descriptions, host detection and the linker."""
