"""The faster ways of taking a step."""
