"""Measures `qharden learn`: its memory, and how well its estimate holds.

Usage: python3 benches/learn.py memory | estimate TASKS.jsonl
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LEARN = ["qharden", "learn", "--force", "-o", "out.toml", "--report", "report.json"]
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def memory() -> None:
    for count in (200, 2000):
        lines = (json.dumps({"id": n, "code": f"open('f{n}', 'w').write('x')"}) for n in range(count))
        Path("tasks.jsonl").write_text("\n".join(lines))
        process = subprocess.Popen([*LEARN, "--no-replay", "--tasks", "tasks.jsonl"], **QUIET)
        peak = 0
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(
                [peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))]
            )
            time.sleep(0.05)
        print(f"{count} tasks: {peak / 1024:.1f} MiB")


def is_refused(line: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "main.py").write_text(json.loads(line)["code"])
        subprocess.run(
            ["qharden", "run", "-p", "out.toml", "--report", f"{folder}/r", f"{folder}/main.py"],
            check=False,
            **QUIET,
        )
        report = json.loads(Path(folder, "r").read_text())
    return report["status"] != "ok" or bool(report["denials"])


def estimate(lines: list[str]) -> None:
    for seed in range(100, 120):
        shuffled = random.Random(seed).sample(lines, len(lines))
        seen, unseen = shuffled[: len(lines) // 2], shuffled[len(lines) // 2 :]
        Path("tasks.jsonl").write_text("\n".join(seen))
        subprocess.run([*LEARN, "--tasks", "tasks.jsonl"], check=True, **QUIET)
        rate, low, high = map(
            json.loads(Path("report.json").read_text())["coverage"].get, ("miss_rate", "low", "high")
        )
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            measured = sum(pool.map(is_refused, unseen)) / len(unseen)
        verdict = "within" if low <= measured <= high else "OUTSIDE"
        print(
            f"seed {seed}: predicted {rate:.1%} ({low:.1%} to {high:.1%}), measured {measured:.1%}, {verdict}",
            flush=True,
        )


if __name__ == "__main__":
    arguments = [Path(path).read_text().splitlines() for path in sys.argv[2:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        {"memory": memory, "estimate": estimate}[sys.argv[1]](*arguments)
