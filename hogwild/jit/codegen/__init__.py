"""Machine code for the common kernels of a recording, made for its very shapes and layouts."""
