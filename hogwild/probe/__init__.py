"""Finds out, by trials on real steps, how many workers may train a model at once."""
