"""The other machines. They show results and crashes, never speed."""

import compileall
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fuzz.platforms import packages
from fuzz.platforms.packages import BUILD

ARM_CPUS = {"sdot": "neoverse-n1", "i8mm": "max,pauth-impdef=on", "portable": "cortex-a72"}
"""qemu's models, by the best instructions that they have."""

_WINDOWS_PYTHON = "3.11"


@dataclass(frozen=True)
class Guest:
    name: str
    python: Sequence[str]
    code: Path
    """Its copy of the checkout."""
    variables: dict[str, str] = field(repr=False)
    is_windows: bool = False

    def path(self, path: Path) -> str:
        return _on_drive_z(path) if self.is_windows else str(path)

    def start(self, *arguments: object, folder: Path, **variables: str | Path) -> "subprocess.Popen[bytes]":
        """Its Python. Paths are given as it spells them."""

        def spelled(word: object) -> str:
            return self.path(word) if isinstance(word, Path) else str(word)

        own = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("PYTHON", "QUANTKIT", "HF_"))
        }
        own |= self.variables | {name: spelled(value) for name, value in variables.items()}
        command, pipe = [*self.python, *map(spelled, arguments)], subprocess.PIPE
        return subprocess.Popen(command, cwd=folder, env=own, stdin=pipe, stdout=pipe, stderr=pipe)


def arm(cpu: str, testing: bool) -> Guest:
    qemu = packages.from_debian("qemu", "qemu-user-static") / "usr/bin/qemu-aarch64-static"
    root = packages.from_debian("arm-root", "python3", "libstdc++6", architecture="arm64")
    real = (root / "usr/bin/python3").resolve()
    tags = [f"manylinux{release}_aarch64" for release in ("_2_31", "_2_28", "_2_27", "2014")]
    sites = _sites("arm", real.name.removeprefix("python"), tags, packages.dependencies(), testing)
    code = packages.copy_of_checkout("arm-code")
    for folder in (root / "usr/lib" / real.name, *sites, code):  # far quicker here than under qemu
        compileall.compile_dir(folder, quiet=2, rx=re.compile(r"/(tests?|pygments|inference)/"))
    # Child processes need a `sys.executable` that the host can start.
    python = root / f"usr/bin/python-{cpu}"
    words = [qemu, "-cpu", ARM_CPUS[cpu], "-L", root, "-0", python, real]
    python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n', "utf-8")
    python.chmod(0o755)
    variables = {"PYTHONPATH": ":".join(map(str, [code, *sites])), "QUANTKIT_CACHE": str(BUILD / "arm-cache")}
    return Guest(f"Arm with {cpu}", [str(python)], code, variables)


@contextmanager
def windows(testing: bool) -> Iterator[Guest]:
    wine = packages.from_debian("wine", "wine64", "libwine") / "usr/lib"
    python = packages.from_conda_forge("windows-python", "win-64", f"python={_WINDOWS_PYTHON}")
    needs = [*packages.dependencies("serve"), "colorama"]  # pip judges markers as on Linux
    sites = _sites("windows", _WINDOWS_PYTHON, ["win_amd64"], needs, testing)
    code, prefix = packages.copy_of_checkout("windows-code"), BUILD / "wine-prefix"
    if not list(wine.glob("*/wine/x86_64-windows/bcryptprimitives.dll")):
        _add_random_bytes(python)
    loader, server = wine / "wine/wine64", wine / "wine/wineserver64"
    variables = {
        "WINEPREFIX": str(prefix),
        "WINELOADER": str(loader),
        "WINESERVER": str(server),
        "WINEPATH": _on_drive_z(python / "Library/bin"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",
        "LD_LIBRARY_PATH": str(wine / "x86_64-linux-gnu"),
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 claims to make them, and does not
        "LC_ALL": "C.UTF-8",
        "PYTHONPATH": ";".join(map(_on_drive_z, [code, *sites])),
        "QUANTKIT_CACHE": _on_drive_z(BUILD / "windows-cache"),
    }
    prefix.mkdir(exist_ok=True)
    # Wine's services inherit the streams of whatever starts them, so that must not be a pipe which is read.
    own, nothing = os.environ | variables, subprocess.DEVNULL
    subprocess.run([server, "-k"], env=own, check=False)  # a run that was killed leaves its server
    try:
        for command in ([str(server), "-p"], [str(loader), "winecfg", "-v", "win10"]):
            if subprocess.run(command, env=own, stdin=nothing, stdout=nothing, stderr=nothing).returncode:
                sys.exit(f"{shlex.join(command)} failed. Delete {prefix}, and try again.")
        yield Guest("Wine", [str(loader), str(python / "python.exe")], code, variables, is_windows=True)
    finally:
        subprocess.run([server, "-k"], env=own, check=False)  # ends the programs of this prefix alone


def _sites(name: str, python: str, tags: list[str], needs: list[str], testing: bool) -> list[Path]:
    lists = {"site": needs} | ({"tests": ["pytest", "hypothesis"]} if testing else {})
    return [packages.from_pypi(f"{name}-{part}", python, tags, each) for part, each in lists.items()]


def _add_random_bytes(folder: Path) -> None:
    """Libraries written in Rust need one function that Wine 8 has only under an older name."""
    (exports := folder / "bcryptprimitives.def").write_text(
        "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n", "utf-8"
    )
    packages.call("ld", "-m", "i386pep", "--shared", "-e", "0", exports, "-o", exports.with_suffix(".dll"))


def _on_drive_z(path: Path) -> str:
    return "Z:" + str(path.absolute()).replace("/", "\\")
