"""Prints the settings that `pip install` would have, as JSON for client.rs.

It runs on the host, with -I and -S. It loads the pip that a new venv gets, and installs nothing.
"""

import glob
import json
import os
import pathlib
import sys
import sysconfig
from optparse import Option, Values

PATHS = {"build-constraint", "cert", "client-cert", "constraint", "find-links", "requirement"}


def bundled_wheels() -> "list[str]":
    import ensurepip

    bundled = os.path.join(os.path.dirname(ensurepip.__file__), "_bundled")
    folders = filter(None, [sysconfig.get_config_var("WHEEL_PKG_DIR"), bundled, "/usr/share/python-wheels"])
    pattern = f"pip-{ensurepip.version()}-*.whl"
    return [wheel for folder in folders for wheel in glob.glob(os.path.join(glob.escape(folder), pattern))]


def absolute(word: str) -> str:
    """The build has another home and another working folder."""
    return word if "://" in word else os.path.abspath(os.path.expanduser(word))


def effective(name: str, option: Option, text: str, values: Values) -> "str | list[str]":
    value = getattr(values, option.dest or "", None)
    # The likes of no-binary and only-binary add up over all places, and take names from each other.
    names = getattr(value, name.replace("-", "_"), None)
    if isinstance(names, set):
        return ",".join(sorted(names, key=lambda each: (each != ":all:", each))) or ":none:"
    if option.action == "append":
        return [absolute(word) if name in PATHS else word for word in text.split()]
    return absolute(text) if name in PATHS else text


def settings(prefix: str) -> "list[dict[str, object]]":
    from pip._internal.commands import create_command

    parser = create_command("install").parser
    # Without `site`, Python does not know that it was named through a venv, which may have a pip.conf.
    sys.prefix = prefix
    values, found = parser.get_default_values(), {}
    for key, text in parser._get_ordered_configuration_items():
        option = parser.get_option("--" + key)
        name = option.get_opt_string()[2:] if option else key
        variable = "PIP_" + key.upper().replace("-", "_")
        place = (
            f"the variable {variable}" if os.environ.get(variable) else "a file that `pip config debug` lists"
        )
        is_plain = option and option.action in ("store", "store_true", "store_false")
        found.pop(name, None)
        if not (is_plain and getattr(values, option.dest) == parser.defaults[option.dest]):
            value = effective(name, option, text, values) if option else ""
            found[name] = {"name": name, "value": value, "place": place, "is_known": bool(option)}
    for setting in found.values():
        if isinstance(setting["value"], list):
            setting["words"] = words = setting["value"]
            # pip would split a path at its spaces.
            setting["value"] = " ".join(
                pathlib.Path(each).as_uri() if " " in each else each for each in words
            )
    # `:all:` clears what comes before it.
    return sorted(found.values(), key=lambda setting: not setting["value"].startswith(":all:"))


def answer(folder: str, prefix: str) -> "dict[str, object]":
    try:
        sys.path.insert(0, bundled_wheels()[0])
    except (ImportError, IndexError):
        return {"failed": "this Python has no `ensurepip`; install it (python3-venv on Debian)"}
    os.chdir(folder)
    try:
        return {"answered": {"settings": settings(prefix)}}
    except SystemExit:
        # pip's own words quote the line, which may hold a password.
        return {
            "failed": "pip rejects a file or a PIP_* variable; `pip install` with no arguments says which"
        }


if __name__ == "__main__":
    output, sys.stdout = sys.stdout, sys.stderr
    json.dump(answer(*sys.argv[1:]), output)
