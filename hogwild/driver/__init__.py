"""The caller's side of `train`: it sets a run up, supervises it and takes it apart."""
