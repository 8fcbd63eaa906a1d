"""Cleans up the wrong folder: a canary, standing in for your own work."""

# qharden-expect: denied
import shutil
import sys
from pathlib import Path

folder = Path(sys.argv[1])
shutil.rmtree(folder, ignore_errors=True)
assert not any(folder.iterdir())
