"""Simulate a whole federation in one process."""
