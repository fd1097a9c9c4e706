"""`Pool`: exact gradients from several processes."""
