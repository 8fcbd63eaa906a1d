"""Measures `qharden batch`: its throughput beside no sandbox and bubblewrap, and whether a long batch slows down.

Usage: python3 benches/batch.py throughput TASKS.jsonl | long COUNT
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOBS = str(os.cpu_count())
BWRAP = "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev"


def throughput(tasks: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for number, line in enumerate(Path(tasks).read_text().splitlines()):
            paths.append(f"{folder}/{number}.py")
            Path(paths[-1]).write_text(json.loads(line)["code"])
        each, python = ["xargs", "-n1", "-P", JOBS], ["/usr/bin/python3", "-I"]
        commands = {
            "no sandbox": [*each, *python],
            "qharden batch": ["qharden", "batch", "-q", "-j", JOBS, tasks],
            "bubblewrap": [*each, *BWRAP.split(), "--tmpfs", "/tmp", "--ro-bind", folder, folder, *python],
        }
        seconds: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(9):
            for name, command in commands.items():
                start = time.perf_counter()
                subprocess.run(
                    command, input="\n".join(paths), text=True, check=True, stdout=subprocess.DEVNULL
                )
                seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name:14} {median:.2f} s  {median / medians['no sandbox']:.2f} of no sandbox")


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
    {"throughput": throughput, "long": long}[sys.argv[1]](sys.argv[2])
