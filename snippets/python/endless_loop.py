"""A loop that never ends, were it not for a deadline of its own."""

# qharden-expect: limit cpu_time or wall_time
import time

deadline = time.monotonic() + 120
while time.monotonic() < deadline:
    pass
