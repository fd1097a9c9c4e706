"""Sync mode's speed-up: workers compute the gradients of the parts of a batch, and the caller adds them up."""
