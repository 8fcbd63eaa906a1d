"""Takes up to 2 GiB."""

# qharden-expect: limit memory
import time

hoard = [b"x" * 2**20 for _ in range(2048)]
time.sleep(1)
