"""Finds the qharden program that came with this package."""

from __future__ import annotations

import functools
import os
from importlib import metadata
from pathlib import Path

from ._result import QhardenError


@functools.cache
def _installed() -> str:
    try:
        files = metadata.files("qharden") or []
    except metadata.PackageNotFoundError:
        files = []
    recorded = [Path(file.locate()) for file in files if file.name == "qharden"]
    # `pip install --target` moves the program here without recording that.
    for path in [*recorded, Path(__file__).parent.parent / "bin/qharden"]:
        if path.is_file():
            return str(path.resolve())
    raise QhardenError("the qharden program is missing; reinstall the package, or name it in QHARDEN_BINARY")


def binary() -> str:
    """Never one from PATH, which could be of another version."""
    return os.environ.get("QHARDEN_BINARY") or _installed()
