"""What the summary and the checkpoint call the speed-ups that have a gate."""

CHANNELS_LAST = "channels-last"
STACKING = "stacking"
SPLITTING = "split batches"
