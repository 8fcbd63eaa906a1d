"""What a run came to."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["ok", "failed", "limit", "denied", "compile_error", "wrong_output", "early_exit", "error"]


class QhardenError(Exception):
    """qharden, the host or an argument is at fault. Nothing that the sandboxed program does raises this."""


@dataclass(frozen=True)
class Breach:
    """The ceiling that stopped a run. The values are milliseconds, bytes or a count."""

    name: str
    ceiling: int
    observed: int
    certain: bool


@dataclass(frozen=True)
class Denial:
    """Something that the policy refused, and what would allow it."""

    kind: str
    name: str
    count: int
    fix: str
    #: The kernel surface that the call leads to, if any.
    surface: str | None = None


@dataclass(frozen=True)
class Usage:
    wall_ms: float
    cpu_ms: float
    peak_memory_bytes: int


@dataclass(frozen=True)
class Result:
    """One run. `report` is all of it, as a line of `qharden batch` has it."""

    id: str | int | float | None
    status: Status
    exit_code: int | None
    signal: str | None
    stdout: str
    stderr: str
    limit: Breach | None
    denials: tuple[Denial, ...]
    usage: Usage
    message: str | None
    meta: Any
    report: dict[str, Any] = field(repr=False)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @classmethod
    def from_report(cls, report: dict[str, Any]) -> Result:
        def pick(kind: Any, source: dict[str, Any]) -> Any:
            return kind(**{name: source[name] for name in kind.__dataclass_fields__})

        parts = {
            "limit": report["limit"] and pick(Breach, report["limit"]),
            "denials": tuple(pick(Denial, {"surface": None, **denial}) for denial in report["denials"]),
            "usage": pick(Usage, report["usage"]),
            "report": report,
        }
        result: Result = pick(cls, {**report, **parts})
        return result
