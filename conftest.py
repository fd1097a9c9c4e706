import compileall
import os
from pathlib import Path

# Test files run side by side, and torch's idle threads would spin on the other file's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Where Python is told to write no bytecode, each process that a test starts would compile the package again.
compileall.compile_dir(Path(__file__).with_name("hogwild"), quiet=2)
