"""Uses no CPU, so only the clock can stop it."""

# qharden-expect: limit wall_time
import time

time.sleep(120)
