"""Unpacks packages into folders under build/. Nothing is installed on the host, so none of it needs root."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import tomllib

CHECKOUT = Path(__file__).resolve().parents[2]
BUILD = CHECKOUT / "build" / "platforms"

_PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]


def call(*command: object, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    if not shutil.which(words[0]):
        raise SystemExit(f"This needs {words[0]}, on Debian or Ubuntu for x86-64.")
    done = subprocess.run(words, env=env, input="", capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


@contextmanager
def _once(name: str, contents: Sequence[str]) -> Iterator[Path | None]:
    """An empty folder to fill, or None if it already has those contents."""
    folder = BUILD / name
    if (record := folder / ".contents").exists() and record.read_text("utf-8") == "\n".join(contents):
        yield None
        return
    print(f"Setting up {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    BUILD.mkdir(parents=True, exist_ok=True)
    yield folder
    record.write_text("\n".join(contents), "utf-8")


def from_debian(name: str, *packages: str, architecture: str | None = None) -> Path:
    """With their dependencies: those that the host lacks, or all of them for another architecture."""
    with _once(name, packages) as folder, tempfile.TemporaryDirectory() as work:
        if folder:
            settings = {"Dir::State::Lists": work, "Dir::Cache": work, "Dir::Cache::Archives": work}
            settings["Debug::NoLocking"] = "1"
            if architecture:
                settings |= {"APT::Architecture": architecture, "APT::Architectures": architecture}
                settings["Dir::State::Status"] = str(status := Path(work, "status"))
                status.touch()
            Path(work, "partial").mkdir()
            apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
            call(*apt, "update")
            call(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
            for archive in Path(work).glob("*.deb"):
                call("dpkg", "-x", archive, folder)
    return BUILD / name


def from_conda_forge(name: str, platform: str, *packages: str) -> Path:
    with _once(name, packages) as folder:
        if folder:
            channel = ("--override-channels", "-c", "conda-forge")
            call(
                "micromamba", "create", "-y", "-q", "-p", folder, "--platform", platform, *channel, *packages
            )
    return BUILD / name


def from_pypi(name: str, python: str, platforms: Sequence[str], requirements: Sequence[str]) -> Path:
    with _once(name, [python, *requirements]) as folder:
        if folder:
            wheels = ["--only-binary=:all:", f"--python-version={python}"]
            wheels += [f"--platform={platform}" for platform in platforms]
            call(sys.executable, "-m", "pip", "install", "--no-compile", "-t", folder, *wheels, *requirements)
    return BUILD / name


def dependencies(extra: str | None = None) -> list[str]:
    """quantkit's own, and those of one extra."""
    return [*_PROJECT["dependencies"], *_PROJECT["optional-dependencies"].get(extra, ())]


def copy_of_checkout(name: str) -> Path:
    """Laid out as installed, with the tests beside it."""
    folder = BUILD / name
    shutil.rmtree(folder, ignore_errors=True)
    for part in ("quantkit", "tests", "fuzz", "bench", "quantkit/kernels", "quantkit/reference"):
        source = CHECKOUT / Path(part).name
        shutil.copytree(source, folder / part, dirs_exist_ok=True)  # with their bytecode, which saves time
    (info := folder / f"quantkit-{_PROJECT['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: quantkit\nVersion: {_PROJECT['version']}\n", "utf-8"
    )
    return folder
