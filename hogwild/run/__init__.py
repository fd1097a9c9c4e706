"""The caller's side of `train`: check, start, watch, report, save."""
