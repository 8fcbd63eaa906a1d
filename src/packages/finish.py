"""The last steps of a venv's build, run in a sandbox by the Python that it was made from."""

import glob
import importlib.metadata
import os
import py_compile
import shutil
import subprocess
import sys


def install(folder: str) -> None:
    wheels = glob.glob(os.path.join(glob.escape(folder), "wheels", "*.whl"))
    pip = [f"{folder}/bin/python", "-I", "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
    if (
        wheels
        and subprocess.run([*pip, "install", "--no-index", "--no-deps", *wheels], check=False).returncode
    ):
        sys.exit(1)
    shutil.rmtree(f"{folder}/wheels", ignore_errors=True)


def replace(path: str, text: str) -> None:
    if os.path.lexists(path):
        os.unlink(path)
    with open(path, "x", encoding="utf-8") as file:
        file.write(text)


def close(folder: str, name: str) -> None:
    site = glob.glob(os.path.join(glob.escape(folder), "lib", "*", "site-packages"))[0]
    with open("inside.py", encoding="utf-8") as file:
        replace(f"{site}/_qharden.py", file.read().replace("{name}", name))
    py_compile.compile(f"{site}/_qharden.py")
    replace(f"{site}/_qharden.pth", "import _qharden\n")
    os.makedirs(f"{site}/pip", exist_ok=True)
    replace(f"{site}/pip/__main__.py", "import _qharden\n\n_qharden.pip()\n")
    for program in ("pip", "pip3", "pip{}.{}".format(*sys.version_info)):
        replace(f"{folder}/bin/{program}", '#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n')
        os.chmod(f"{folder}/bin/{program}", 0o755)
    found = {
        f"{each.metadata['Name']}=={each.version}" for each in importlib.metadata.distributions(path=[site])
    }
    print(*sorted(found, key=str.lower), sep="\n")


if __name__ == "__main__":
    errand, name, folder = sys.argv[1:]
    install(folder) if errand == "install" else close(folder, name)
