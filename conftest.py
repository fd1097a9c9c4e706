import os

# Test files run side by side, and torch's idle threads would spin on the other file's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
