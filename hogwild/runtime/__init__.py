"""Processes, pickling and shared memory. Nothing here knows of training."""
