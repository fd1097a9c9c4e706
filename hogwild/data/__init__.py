"""The forms of `data`, and a worker's way through them."""
