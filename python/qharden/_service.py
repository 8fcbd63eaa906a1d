"""A qharden process that stays, with a socket as its stdin and another as its stdout."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any

from ._process import failure, spawn
from ._result import QhardenError

_all: weakref.WeakSet[Service] = weakref.WeakSet()


def _end(process: subprocess.Popen[bytes], files: Sequence[Any]) -> None:
    process.terminate()
    process.wait()
    for file in files:
        file.close()


class Service:
    """It ends when this is closed or collected, or when this process dies. A fork of this process has no part in it."""

    def __init__(self, command: Sequence[str]) -> None:
        self.sockets, theirs = zip(socket.socketpair(), socket.socketpair())
        for ours in self.sockets:
            ours.settimeout(None)
        self._readers = [open(ours.fileno(), "rb", closefd=False) for ours in self.sockets]  # noqa: SIM115
        self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs[0], theirs[1]:
            for end in theirs:
                end.settimeout(None)
            # In a session of its own, so that Ctrl-C at a prompt does not end it.
            self._process = spawn(
                command,
                stdin=theirs[0].fileno(),
                stdout=theirs[1].fileno(),
                stderr=self._stderr,
                start_new_session=True,
            )
        self._finalizer = weakref.finalize(
            self, _end, self._process, [*self._readers, *self.sockets, self._stderr]
        )
        _all.add(self)

    def is_alive(self) -> bool:
        return self._finalizer.alive and self._process.poll() is None

    def close(self) -> None:
        self._finalizer()

    def is_closed(self) -> bool:
        return not self._finalizer.alive

    def disown(self) -> None:
        self._finalizer.detach()
        for ours in self.sockets:
            ours.close()

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """Turns its end into an error with its last words."""
        try:
            yield
        except (ConnectionError, EOFError, ValueError) as cause:
            if self.is_closed():
                raise QhardenError("it was closed meanwhile") from cause
            raise failure(self._stderr, self._process.wait()) from None

    def read_line(self, which: int) -> bytes:
        line = self._readers[which].readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def read(self, which: int, length: int) -> bytes:
        content = self._readers[which].read(length)
        if len(content) < length:
            raise EOFError
        return content


def _disown_all() -> None:
    for service in list(_all):
        service.disown()


os.register_at_fork(after_in_child=_disown_all)
