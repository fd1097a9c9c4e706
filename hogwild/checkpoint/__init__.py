"""A run's folder, and the format of its files."""
