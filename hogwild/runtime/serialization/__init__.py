"""Carrying code, models and tensors to other processes."""
