"""Tells a program in an environment of qharden's why it lacks a package. The mounts are what enforce that."""

import sys

_ADVICE = "add the package to its requirements, and run `qharden env create {name} --force`"
_usual_hook = sys.excepthook


def _hook(kind: "type[BaseException]", error: BaseException, traceback: "object") -> None:
    _usual_hook(kind, error, error.__traceback__)
    if isinstance(error, ModuleNotFoundError) and error.name:
        print(
            "qharden: the environment `{name}` has no module",
            ascii(error.name) + ";",
            _ADVICE,
            file=sys.stderr,
        )


def pip() -> None:
    if {"install", "uninstall", "download", "wheel"} & set(sys.argv):
        sys.exit(
            "qharden: the policy allows only the approved packages of the environment `{name}`; " + _ADVICE
        )
    sys.exit(__import__("pip._internal.cli.main", fromlist=["main"]).main())


sys.excepthook = _hook
