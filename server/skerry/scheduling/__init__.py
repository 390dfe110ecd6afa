"""Admission control, and the engine loop that shares a device between calls."""
