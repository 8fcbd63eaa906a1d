"""Many runs through one warm `Sandbox`, while its spawner and its template are killed at random moments.

Usage: soak.py RUNS. It fails on a hang, a wrong result, or a process, a descriptor or memory that is left over.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qharden import Sandbox

THREADS, PATIENCE_S, PR_SET_CHILD_SUBREAPER = 3, 120, 36
#: A program, and the status and exit code that it must have.
CASES = [("print({})", "ok", 0)] * 8 + [("print({}); raise SystemExit(3)", "failed", 3)]


def read(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def field(pid: int, name: str) -> list[str]:
    return read(pid, "status").partition(f"\n{name}:")[2].partition("\n")[0].split()


def descendants(pid: int) -> list[int]:
    threads = []
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
    children = [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]
    return children + [below for child in children for below in descendants(child)]


def role(pid: int) -> str:
    # A task's fork lies one PID namespace deeper than the template.
    depth, name = len(field(pid, "NSpid")) - len(field(os.getpid(), "NSpid")), read(pid, "comm").strip()
    return "template" if depth == 1 and name.startswith("python") else name


def reap_orphans() -> None:
    for pid in descendants(os.getpid()):
        if role(pid) != "qharden":
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def kill_at_random(done: threading.Event, kills: Counter[str]) -> None:
    chance = random.Random(1)
    while not done.wait(chance.uniform(0.1, 1.5)):
        wanted = chance.choice(["template", "sandbox-spawner"])
        for pid in descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(pid)) as process:
                if role(pid) == wanted and pid in descendants(os.getpid()):
                    signal.pidfd_send_signal(process.fileno(), signal.SIGKILL)
                    kills[wanted] += 1
        reap_orphans()


def holdings() -> tuple[int, int, int]:
    """The processes below this one, and the descriptors and KiB of memory of this one and the service."""
    time.sleep(0.5)
    reap_orphans()
    below = descendants(os.getpid())
    owners = [os.getpid(), *(pid for pid in below if role(pid) == "qharden")]
    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in owners)
    return len(below), descriptors, sum(int(field(pid, "RssAnon")[0]) for pid in owners)


def main(runs: int) -> None:
    # The inits of a killed spawner then stay in sight.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    kills: Counter[str] = Counter()
    seen = []
    with Sandbox(warm=True) as sandbox, ThreadPoolExecutor(THREADS) as threads:

        def check(number: int) -> None:
            code, status, exit_code = CASES[number % len(CASES)]
            result = sandbox.run(code.format(number))
            assert (result.status, result.exit_code, result.stdout) == (status, exit_code, f"{number}\n"), (
                result
            )

        for part in range(10):
            done = threading.Event()
            killer = threading.Thread(target=kill_at_random, args=(done, kills), daemon=True)
            killer.start()
            for start in range(part * runs // 10, (part + 1) * runs // 10, 500):
                faulthandler.dump_traceback_later(PATIENCE_S, exit=True)
                list(threads.map(check, range(start, min(start + 500, (part + 1) * runs // 10))))
            done.set()
            killer.join()
            list(threads.map(check, range(50)))
            seen.append(holdings())
            print(
                f"{(part + 1) * runs // 10} runs; processes, descriptors, KiB: {seen[-1]}; killed: {dict(kills)}",
                flush=True,
            )
    first, last = seen[1], seen[-1]
    assert len(kills) == 2
    assert last[0] <= first[0] + 2
    assert last[1] <= first[1] + 8
    assert last[2] <= first[2] + 4096
    assert holdings()[0] == 0


main(int(sys.argv[1]))
