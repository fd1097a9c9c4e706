"""`@batched`: calls of a function that is written for one item wait, and then run together through `torch.vmap`."""
