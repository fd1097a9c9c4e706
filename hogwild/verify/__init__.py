"""Decides whether a faster way of taking a step may be trusted. It knows no speed-up by name."""
