"""python -m fuzz.installs [--python EXE] [--source wheel|git] [--model MODEL]. Exits 1 if a step fails.

Installs the checkout's last commit into a clean environment and chats, with the install folder read-only, no
compiler on the path, and spaces and non-ASCII letters in every path. Needs the package index. POSIX only.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
_CHAT = "What is the capital of France?\nAnd of Italy?\n"
# Permissions do not bind root until it gives up this capability.
_AS_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def _run(*command: str | Path, env: Mapping[str, str] | None = None, text: str = "") -> str:
    program = shutil.which(command[0]) or command[0]
    done = subprocess.run([program, *command[1:]], env=env, input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _install(source: str, python: str, root: Path) -> tuple[Path, dict[str, str]]:
    """The environment's folder, and variables under which only its programs and git can be found."""
    clone, venv, tools, scratch = (root / f"{name} é 猫" for name in ("clone", "venv", "tools", "temp"))
    _run("git", "clone", "--quiet", CHECKOUT, clone)
    _run(python, "-m", "venv", venv)
    tools.mkdir()
    scratch.mkdir()
    for name in ("git", "git-upload-pack"):
        (tools / name).symlink_to(shutil.which(name) or name)
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PYTHON", "QUANTKIT", "XDG"))
    }
    env |= {"PATH": f"{venv / 'bin'}{os.pathsep}{tools}", "TMPDIR": str(scratch)}
    pip = (venv / "bin/python", "-m", "pip")
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        _run(*pip, "wheel", "--no-deps", "-w", scratch, clone, env=env)
        requirement = str(*scratch.glob("*.whl"))
    _run(*pip, "install", "--no-compile", requirement, env=env)
    shutil.rmtree(clone)
    return venv, env


def _use(venv: Path, env: dict[str, str], model: str, root: Path) -> None:
    (home := root / "home é 猫").mkdir()
    os.chdir(home)
    env = {name: value for name, value in env.items() if name not in ("HF_HOME", "HF_HUB_CACHE")}
    env["HOME"] = str(home)
    if os.path.isfile(model):
        model = str(shutil.copy(model, home / "modèle 猫.gguf"))
    _run("chmod", "-R", "a-w", venv)
    user = _AS_USER if os.geteuid() == 0 else []
    probe = "import os, quantkit; print(os.access(folder := quantkit.__path__[0], os.W_OK), folder)"
    if not (found := _run(*user, venv / "bin/python", "-c", probe, env=env)).startswith(f"False {venv}"):
        raise SystemExit(f"quantkit is writable, or not the installed one: {found}")
    quantkit = [*user, str(venv / "bin/quantkit")]
    _run(*quantkit, "doctor", env=env)
    replies = _run(*quantkit, "run", model, "--temp", "0", "-n", "24", env=env, text=_CHAT)
    print(replies.strip())
    if "Paris" not in replies or "Rome" not in replies:
        raise SystemExit("The replies are wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--source", choices=["wheel", "git"], default="wheel")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a repository or a GGUF file"
    )
    options = parser.parse_args()
    model = os.path.abspath(options.model) if os.path.isfile(options.model) else options.model
    with tempfile.TemporaryDirectory(prefix="quantkit installé ") as folder:
        venv, env = _install(options.source, options.python, Path(folder))
        _use(venv, env, model, Path(folder))
        print(f"Installed from {options.source} and chatted, on {_run(venv / 'bin/python', '-V').strip()}.")


if __name__ == "__main__":
    main()
