"""Snapshots of the model, and the process that scores them."""
