"""Spreads tasks over a Ray cluster. Install `qharden[ray]` on every node."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from ._result import QhardenError, Result
from ._sandbox import Sandbox, Task, as_fields, refuse_single

try:
    import ray
except ImportError as cause:
    raise ImportError("qharden.ray needs Ray: pip install 'qharden[ray]'") from cause


def _run_chunk(sandbox: Sandbox, tasks: list[Task]) -> list[Result]:
    node = ray.get_runtime_context().get_node_id()
    return [Result.from_report({**result.report, "node": node}) for result in sandbox.map(tasks, jobs=1)]


def map(
    sandbox: Sandbox, tasks: Iterable[Task], *, chunk_size: int = 16, retries: int = 10
) -> Iterator[Result]:
    """As `Sandbox.map`, with one task running for each CPU of the cluster. `report["node"]` says where.

    The chunks of a node that is lost run again elsewhere, so a task may run twice, and has one result.
    """
    refuse_single(tasks)
    if chunk_size < 1:
        raise QhardenError("chunk_size must be at least 1")
    remote = ray.remote(num_cpus=1, max_retries=retries, scheduling_strategy="SPREAD")(_run_chunk)
    numbered = (as_fields(task, position) for position, task in enumerate(tasks))
    pending: deque[Any] = deque()
    try:
        while chunk := list(itertools.islice(numbered, chunk_size)):
            pending.append(remote.remote(sandbox, chunk))
            while len(pending) > 4 * ray.cluster_resources().get("CPU", 1):
                yield from _results(pending.popleft())
        while pending:
            yield from _results(pending.popleft())
    finally:
        for reference in pending:
            ray.cancel(reference)


def _results(reference: Any) -> list[Result]:
    try:
        results: list[Result] = ray.get(reference)
    except ray.exceptions.RayError as cause:
        raise QhardenError(f"a chunk of tasks could not be run: {cause}") from cause
    return results
