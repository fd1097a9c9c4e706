"""Faster steps that give the eager step's result."""
