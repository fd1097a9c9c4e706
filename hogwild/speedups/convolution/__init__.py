"""Channels-last convolutions, and kernels of our own for small ones."""
