"""Looks around, then takes more memory than it should."""

import os
import time

print("I can see:", *sorted(os.listdir("/")))
hoard = [b"x" * 2**20 for _ in range(1024)]
time.sleep(1)
