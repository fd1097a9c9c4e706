"""Who trains on what, and how far each has come."""
