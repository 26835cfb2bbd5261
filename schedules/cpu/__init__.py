"""Schedules for CPUs, sized from the target's registers and caches."""
