"""Descriptions of processors, host detection, and emulation."""
