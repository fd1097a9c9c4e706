"""Like members of an ensemble take their turn together, and get their gradients from one pass."""
