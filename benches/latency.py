"""One warm `Sandbox.run("pass")` after a pause, beside an interpreter with no sandbox. They take turns."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Callable

from qharden import Sandbox

ROUNDS = 200
PAUSE_S = 0.05


def milliseconds(action: Callable[[], bool]) -> float:
    time.sleep(PAUSE_S)
    start = time.perf_counter()
    assert action()
    return (time.perf_counter() - start) * 1000


with Sandbox(warm=True) as sandbox:
    contestants = {
        "no sandbox": lambda: subprocess.call(["/usr/bin/python3", "-I", "-c", "pass"]) == 0,
        "warm": lambda: sandbox.run("pass").ok,
    }
    rounds = [[milliseconds(action) for action in contestants.values()] for _ in range(ROUNDS)]
medians = [statistics.median(column) for column in zip(*rounds)]
for name, median in zip(contestants, medians):
    print(f"{name:<12} {median:6.2f} ms  {median / medians[0]:.2f} of no sandbox")
