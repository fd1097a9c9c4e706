"""What the summary and the checkpoint call the speed-ups."""

FUSED = "fused optimizer"
CHANNELS_LAST = "channels-last"
REPLAYED = "replayed step"
COMPILED = "compiled step"
STACKING = "stacking"
SPLITTING = "split batches"
