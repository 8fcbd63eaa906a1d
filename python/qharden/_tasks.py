"""Which service a task goes to, and how many tasks are under way in a `map`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import select
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

from ._result import QhardenError
from ._service import Call, Report, Service

TASK = {"do": "task"}
#: One slow task holds back the results after it, and not the work, until they have this many bytes.
MOST_HELD_BYTES = 64 << 20
#: As many as asyncio has threads. With more at once, a task's wall time would depend on its neighbours.
_MOST_WARM_IN_A_LOOP = min(32, (os.cpu_count() or 1) + 4)


@dataclass
class _Shared:
    service: Service
    calls: int = 0
    #: Whether it is to end when its calls have.
    is_ending: bool = False


#: For each warm sandbox, the service that has its interpreter loaded. It ends when the sandbox is collected.
_warm: weakref.WeakKeyDictionary[object, _Shared] = weakref.WeakKeyDictionary()
_lock = threading.RLock()
_turns: weakref.WeakValueDictionary[object, asyncio.Semaphore] = weakref.WeakValueDictionary()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _warm.clear()


os.register_at_fork(after_in_child=_forget_the_parents)


@contextlib.contextmanager
def call(owner: object, options: Sequence[str]) -> Iterator[Call]:
    """A cold call has a service of its own, which sees the profile and the environment as they are now."""
    if "--warm" not in options:
        service = Service([*options, "--jobs=1"])
        with service.begin() as own, contextlib.closing(service):
            yield own
        return
    with _lock:
        shared = _warm.get(owner)
        if shared is None or not shared.service.is_alive():
            shared = _warm[owner] = _Shared(Service(options))
        shared.calls += 1
    has_failed = True
    try:
        with shared.service.begin() as one:
            yield one
        has_failed = False
    finally:
        with _lock:
            shared.calls -= 1
            if shared.calls == 0 and (has_failed or shared.is_ending):
                shared.service.close()


async def run_async(owner: object, options: Sequence[str], task: bytes) -> Report:
    async with contextlib.AsyncExitStack() as stack:
        if "--warm" in options:
            turns = _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_MOST_WARM_IN_A_LOOP))
            await stack.enter_async_context(turns)
        return await stack.enter_context(call(owner, options)).report_async(TASK, task)


def close(owner: object) -> None:
    with _lock:
        if shared := _warm.pop(owner, None):
            shared.is_ending = True
            if shared.calls == 0:
                shared.service.close()


def run_many(options: Sequence[str], tasks: Iterator[bytes], jobs: int) -> Generator[Report, None, None]:
    """Yields in the order of `tasks`."""
    service, poller = Service([*options, f"--jobs={jobs}"]), select.poll()
    running: dict[int, tuple[int, Call]] = {}
    finished: dict[int, tuple[Report, int]] = {}
    sent = given = held_bytes = 0
    # Each call takes a descriptor. Calls that wait for their turn may get it in any order, so one job has none waiting.
    most_calls = min(2 * jobs - (jobs == 1), resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    task = None
    try:
        while True:
            has_room = (
                len(running) < most_calls and sent - given < 1024 * jobs and held_bytes < MOST_HELD_BYTES
            )
            if has_room and (task := task or next(tasks, None)):
                try:
                    one = service.begin()
                except QhardenError:
                    if not running:
                        raise
                    most_calls = len(running)
                    continue
                running[one.fileno()], sent = (sent, one), sent + 1
                poller.register(one, select.POLLIN)
                one.send(TASK, task)
                task = None
                continue
            if not running:
                return
            for descriptor, _ in poller.poll():
                poller.unregister(descriptor)
                position, one = running.pop(descriptor)
                with one:
                    finished[position] = _renumbered(one.report(), position + 1), one.size
                held_bytes += one.size
            while given in finished:
                report, size = finished.pop(given)
                given, held_bytes = given + 1, held_bytes - size
                yield report
    finally:
        service.close()
        for _, one in running.values():
            one.__exit__()


def _renumbered(report: Report, line: int) -> Report:
    """To the service, each task is line 1."""
    if "line" not in report:
        return report
    return {**report, "line": line, "message": f"line {line}: {report['message'].removeprefix('line 1: ')}"}
