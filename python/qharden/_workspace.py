"""Several commands over one private folder."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Union

from . import _process
from ._binary import binary
from ._result import QhardenError, Result
from ._service import Service

_Name = Union[str, "os.PathLike[str]"]
_COMMANDS, _THE_REST = 0, 1


def _text(name: _Name) -> str:
    try:
        return os.fspath(name).encode().decode()
    except UnicodeError:
        raise QhardenError(f"{name!r} is not UTF-8") from None


class Workspace:
    """A private folder that lasts from one command to the next. `Sandbox.workspace` makes one.

    Commands take turns; every other method can be called from another thread while one runs. It ends when it is closed
    or collected, when this process dies, or when an exception such as KeyboardInterrupt cuts a call short.
    """

    def __init__(self, options: Sequence[str]) -> None:
        self._service = Service([binary(), "workspace", f"--owner={os.getpid()}", *options])
        self._turns = (threading.Lock(), threading.Lock())
        self._is_paused = False
        self._ask(_THE_REST, {"do": "open"})

    def __enter__(self) -> Workspace:  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(
        self, which: int, request: Mapping[str, Any], content: bytes = b""
    ) -> tuple[dict[str, Any], bytes]:
        service, line = self._service, _process.encode(request)
        if service.is_closed():
            raise QhardenError("the workspace is closed")
        with self._turns[which]:
            try:
                with service.talking():
                    service.sockets[which].sendall(line + content)
                    answer = json.loads(service.read_line(which))
                    content = service.read(which, answer.get("bytes", 0))
            except BaseException:
                # The next call would take this one's answer for its own.
                self.close()
                raise
        if "error" in answer:
            raise QhardenError(answer["error"])
        return answer, content

    def _run(self, task: Mapping[str, Any], words: list[str] | None) -> Result:
        if self._is_paused:
            raise QhardenError("the workspace is paused; resume it first")
        answer, _ = self._ask(_COMMANDS, {"do": "run", "task": {"id": 0, **task}, "words": words})
        return Result.from_report(_process.checked_posture(answer["result"]))

    def run(
        self,
        code: str,
        *,
        stdin: str | None = None,
        test: str | None = None,
        expected_stdout: str | None = None,
    ) -> Result:
        """Runs a program in the profile's language. It stays in the folder, as main.py or the like."""
        return self._run(
            {"code": code, "stdin": stdin, "test": test, "expected_stdout": expected_stdout}, None
        )

    def command(self, words: str | Sequence[_Name], *, stdin: str | None = None) -> Result:
        """Runs a program with its arguments, or a string as a line for `sh`."""
        spelled = ["sh", "-c", words] if isinstance(words, str) else words
        return self._run({"code": "", "stdin": stdin}, [_text(word) for word in spelled])

    def put(self, name: _Name, content: str | bytes) -> None:
        """Writes a file, and the folders above it. `name` is a relative path without `..`."""
        data = content.encode() if isinstance(content, str) else memoryview(content).tobytes()
        self._ask(_THE_REST, {"do": "put", "name": _text(name), "bytes": len(data)}, data)

    def get(self, name: _Name) -> bytes:
        """Reads a regular file. A link is followed only if it is relative and stays inside."""
        return self._ask(_THE_REST, {"do": "get", "name": _text(name)})[1]

    def remove(self, name: _Name) -> None:
        """Removes a file, a link or a folder. While a command runs, the folder must be empty."""
        self._ask(_THE_REST, {"do": "remove", "name": _text(name)})

    def pause(self) -> None:
        """Stops the running command, if there is one, and its clock. Until `resume`, none can start."""
        self._ask(_THE_REST, {"do": "pause"})
        self._is_paused = True

    def resume(self) -> None:
        self._ask(_THE_REST, {"do": "resume"})
        self._is_paused = False

    def close(self) -> None:
        """Ends the running command, if there is one, and frees the folder."""
        self._service.close()
