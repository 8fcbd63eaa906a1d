"""Measures whether a long `qharden batch` slows down or grows.

Usage: python3 benches/batch.py COUNT
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def long(count: str) -> None:
    with tempfile.TemporaryFile("w+") as tasks:
        tasks.writelines(
            json.dumps({"id": n, "language": "sh", "code": ":"}) + "\n" for n in range(int(count))
        )
        tasks.seek(0)
        command = ["qharden", "batch", "-q", "--interpreter", "/usr/bin/dash", "-"]
        batch = subprocess.Popen(command, stdin=tasks, stdout=subprocess.PIPE)
        assert batch.stdout
        tenth, start, failures = int(count) // 10, time.perf_counter(), 0
        for number, line in enumerate(batch.stdout, 1):
            failures += json.loads(line)["status"] != "ok"
            # Just before each tenth is full, when the batch is sure to be still alive.
            if (number + 200) % tenth == 0:
                status = Path(f"/proc/{batch.pid}/status").read_text()
                memory = int(status.split("VmRSS:")[1].split()[0]) / 1024
                print(
                    f"{number + 200:>7}: {tenth / (time.perf_counter() - start):.0f}/s, {memory:.1f} MiB",
                    flush=True,
                )
                start = time.perf_counter()
    print(f"{failures} were not ok; exit code {batch.wait()}")


if __name__ == "__main__":
    long(sys.argv[1])
