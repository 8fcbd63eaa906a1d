"""One `qharden batch` process, for one task or for a stream of them.

Another thread may fork at any moment, and its child then holds a copy of each pipe. So nothing here waits for a pipe
to be closed.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import select
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from ._binary import binary
from ._result import QhardenError

Report = dict[str, Any]
_POLL_MS = 200

# Popen itself waits for a pipe to be closed, so no fork may come while it is under way.
_spawning = threading.RLock()
os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release
)


def spawn(words: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    try:
        with _spawning:
            return subprocess.Popen(words, **options)
    except OSError as cause:
        raise QhardenError(f"cannot start qharden: {cause}") from cause


def encode(task: Mapping[str, Any]) -> bytes:
    try:
        # A lone surrogate is no text that a file could hold.
        return json.dumps(task, ensure_ascii=False, allow_nan=False).encode(errors="replace") + b"\n"
    except (TypeError, ValueError) as cause:
        raise QhardenError(f"a task must be JSON: {cause}") from cause


def _read(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def failure(stderr: IO[bytes], exit_code: int | None) -> QhardenError:
    said = _read(stderr).decode(errors="replace").strip().removeprefix("qharden: ")
    return QhardenError(said or f"qharden ended with {exit_code} before its work was done")


def _parse(line: bytes) -> Report:
    return checked_posture(json.loads(line))


def checked_posture(report: Report) -> Report:
    if fallback := (report["enforced"] or {}).get("fallback"):
        warnings.warn(
            f"qharden uses the weaker `confined` posture: {fallback}; see `qharden doctor`", stacklevel=2
        )
    return report


@contextlib.contextmanager
def _streams(task: bytes) -> Iterator[dict[str, Any]]:
    with contextlib.ExitStack() as stack:
        names = ("stdin", "stdout", "stderr")
        files = {name: stack.enter_context(open(os.memfd_create(name), "w+b", buffering=0)) for name in names}
        files["stdin"].write(task)
        files["stdin"].seek(0)
        yield files


def _only_report(streams: Mapping[str, Any], exit_code: int | None) -> Report:
    line = _read(streams["stdout"])
    if not line.endswith(b"\n"):
        raise failure(streams["stderr"], exit_code)
    return _parse(line)


def command(options: Sequence[str], jobs: int) -> list[str]:
    return [binary(), "batch", "--quiet", f"--jobs={jobs}", *options, "-"]


def run_one(options: Sequence[str], task: bytes) -> Report:
    with _streams(task) as streams, spawn(command(options, 1), **streams) as process:
        try:
            return _only_report(streams, process.wait())
        finally:
            process.terminate()


async def run_one_async(options: Sequence[str], task: bytes) -> Report:
    with (
        _streams(task) as streams,
        spawn(command(options, 1), **streams) as process,
        ThreadPoolExecutor(1) as waiter,
    ):
        try:
            return _only_report(streams, await asyncio.wrap_future(waiter.submit(process.wait)))
        finally:
            process.terminate()


def run_many(options: Sequence[str], tasks: Iterator[bytes], jobs: int) -> Generator[Report, None, None]:
    """Yields in the order of `tasks`, each of which must have its position as its id."""
    with tempfile.TemporaryFile() as stderr:
        process = spawn(
            command(options, jobs), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, bufsize=0
        )
        owner = os.getpid()
        try:
            yield from _exchange(process, tasks, jobs, stderr)
        finally:
            if os.getpid() == owner:
                with process:
                    process.terminate()


def _exchange(
    process: subprocess.Popen[bytes], tasks: Iterator[bytes], jobs: int, stderr: IO[bytes]
) -> Iterator[Report]:
    assert process.stdin
    assert process.stdout
    # One slow task holds back the results after it, and not the work, until this many wait.
    most_ahead = 1024 * jobs
    os.set_blocking(process.stdin.fileno(), False)
    unsent, received = memoryview(b""), bytearray()
    finished: dict[int, Report] = {}
    sent = given = 0
    is_exhausted = False
    while not is_exhausted or given < sent:
        is_wanted = sent - given < most_ahead and sent - given - len(finished) < 2 * jobs
        if is_wanted and not unsent and not is_exhausted:
            task = next(tasks, None)
            is_exhausted = task is None
            if task is not None:
                unsent, sent = memoryview(task), sent + 1
            continue
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        if unsent:
            poller.register(process.stdin, select.POLLOUT)
        ready = dict(poller.poll(_POLL_MS))
        if process.stdin.fileno() in ready:
            try:
                unsent = unsent[process.stdin.write(unsent) or 0 :]
            except BrokenPipeError:
                raise failure(stderr, process.wait()) from None
        if process.stdout.fileno() in ready:
            chunk = process.stdout.read(1 << 16)
            if not chunk:
                raise failure(stderr, process.wait())
            received += chunk
            if b"\n" in chunk:
                *lines, received = received.split(b"\n")
                for report in map(_parse, map(bytes, lines)):
                    position = report["line"] - 1 if "line" in report else report["id"]
                    if position not in range(given, sent):
                        raise QhardenError(f"qharden answered for an unknown task, {position!r}")
                    finished[position] = report
        elif not ready and process.poll() is not None:
            raise failure(stderr, process.returncode)
        while given in finished:
            yield finished.pop(given)
            given += 1
