"""Several nodes under torchrun."""
