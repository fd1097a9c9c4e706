"""The compiled step: a recording, built into one library by Inductor."""
