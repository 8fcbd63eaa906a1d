"""`qharden batch --warm` processes that outlast a call, so that the next one finds its interpreter loaded."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import _process
from ._service import Service

_ids = itertools.count()
#: For each sandbox, those that no call is using. They end when it is collected.
_idle: weakref.WeakKeyDictionary[object, list[Service]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_the_parents)


@contextlib.contextmanager
def _borrowed(owner: object, options: Sequence[str]) -> Iterator[Service]:
    with _lock:
        idle = _idle.setdefault(owner, [])
        idle[:] = filter(Service.is_alive, idle)
        found = idle.pop() if idle else None
    service = found or Service(_process.command(options, 1))
    try:
        yield service
    except BaseException:
        service.close()
        raise
    with _lock:
        idle.append(service)


def _ask(service: Service, task: Mapping[str, Any]) -> _process.Report:
    with service.talking():
        service.sockets[0].sendall(_process.encode({**task, "id": next(_ids)}))
        line = service.read_line(1)
    report = _process.checked_posture(json.loads(line))
    if "line" in report:
        report["message"] = report["message"].removeprefix(f"line {report['line']}: ")
    return {**report, "id": task["id"]}


def run_one(owner: object, options: Sequence[str], task: Mapping[str, Any]) -> _process.Report:
    with _borrowed(owner, options) as service:
        return _ask(service, task)


async def run_one_async(owner: object, options: Sequence[str], task: Mapping[str, Any]) -> _process.Report:
    with _borrowed(owner, options) as service:
        return await asyncio.to_thread(_ask, service, task)


def close(owner: object) -> None:
    with _lock:
        idle = _idle.pop(owner, [])
    for service in idle:
        service.close()
