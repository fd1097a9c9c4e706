"""Records the kernels of one forward and backward pass, with the guards that say for how long they mean the same."""
