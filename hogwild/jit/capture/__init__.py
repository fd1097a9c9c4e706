"""Records the kernels and the Python effects of one call, without letting it change anything."""
