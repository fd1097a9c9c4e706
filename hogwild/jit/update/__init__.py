"""An optimizer's step: in plain torch, and as generated kernels."""
