"""Pieces of a training step and of a run's record. They know nothing of processes."""
