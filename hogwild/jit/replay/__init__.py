"""The replayed step: a recording's kernels, run again on fixed buffers with no autograd and no module code."""
