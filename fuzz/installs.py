"""python -m fuzz.installs [--python EXE] [--source wheel|git|both]. Exits 1 if a step fails.

Installs the checkout's last commit into a clean environment, and runs the README's first commands as a new
user. The install folder is read-only, no compiler is on the path, and every path has spaces and non-ASCII
letters. Needs the package index and the Hugging Face hub. POSIX only.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
_CHAT = "What is the capital of France?\nAnd of Italy?\n"
_BRIEFLY = ("--temp", "0", "-n", "24", "-t", "1")
# Permissions do not bind root until it gives up this capability.
_AS_USER = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]


def _run(*command: str | Path, env: Mapping[str, str] | None = None, text: str = "") -> str:
    program = shutil.which(command[0]) or command[0]
    done = subprocess.run([program, *command[1:]], env=env, input=text, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def _expect(words: str, text: str) -> None:
    if words not in text:
        raise SystemExit(f"{words!r} is missing from:\n{text}")


def _readme_commands() -> tuple[str, dict[str, list[str]]]:
    """Of its first block: the extras that it installs, and each command of quantkit's by its name."""
    block = _run("git", "-C", CHECKOUT, "show", "HEAD:README.md").split("```sh\n")[1].partition("```")[0]
    install, *uses = (shlex.split(line, comments=True) for line in block.splitlines() if line)
    commands = {words[1]: words[1:] for words in uses}
    if install[:2] != ["pip", "install"] or list(commands) != ["pull", "list", "run", "serve", "rm"]:
        raise SystemExit("The README no longer begins with pip install, pull, list, run, serve and rm.")
    return install[2].removeprefix("."), commands


def _install(source: str, extras: str, python: str, root: Path) -> tuple[Path, dict[str, str]]:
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
        if not name.startswith(("PYTHON", "QUANTKIT", "XDG", "OLLAMA"))
    }
    env |= {"PATH": f"{venv / 'bin'}{os.pathsep}{tools}", "TMPDIR": str(scratch)}
    pip = (venv / "bin/python", "-m", "pip")
    url = clone.as_uri().replace("://", "://localhost")  # older pips want a host after a name
    requirement = f"quantkit{extras} @ git+{url}"
    if source == "wheel":
        _run(*pip, "wheel", "--no-deps", "-w", scratch, clone, env=env)
        requirement = str(*scratch.glob("*.whl")) + extras
    _run(*pip, "install", "--no-compile", requirement, env=env)
    shutil.rmtree(clone)
    return venv, env


def _use(venv: Path, env: dict[str, str], commands: dict[str, list[str]], root: Path) -> None:
    (home := root / "home é 猫").mkdir()
    os.chdir(home)
    env = {name: value for name, value in env.items() if not re.fullmatch("HF_HOME|H.*_CACHE", name)}
    env["HOME"] = str(home)
    env["PYTHONPYCACHEPREFIX"] = str(root / "bytecode")  # or each command would compile every module again
    _run("chmod", "-R", "a-w", venv)
    user = _AS_USER if os.geteuid() == 0 else []
    probe = "import os, quantkit; print(os.access(folder := quantkit.__path__[0], os.W_OK), folder)"
    if not (found := _run(*user, venv / "bin/python", "-c", probe, env=env)).startswith(f"False {venv}"):
        raise SystemExit(f"quantkit is writable, or not the installed one: {found}")
    quantkit = [*user, str(venv / "bin/quantkit")]
    _run(*quantkit, "doctor", env=env)
    model = commands["pull"][1]
    _run(*quantkit, *commands["pull"], env=env)
    offline = env | {"HF_HUB_OFFLINE": "1"}  # what was pulled needs no network
    print(listing := _run(*quantkit, *commands["list"], env=offline))
    _expect(f"{model}:", listing)
    replies = _run(*quantkit, *commands["run"], *_BRIEFLY, env=offline, text=_CHAT)
    print(replies.strip())
    for city in ("Paris", "Rome"):
        _expect(city, replies)
    _serve([*quantkit, *commands["serve"]], offline, model)
    print(_run(*quantkit, *commands["rm"], env=offline).strip())
    _expect("no models", _run(*quantkit, *commands["list"], env=offline))
    if left := [path for path in home.rglob("*") if path.is_file() and path.stat().st_size > 1 << 20]:
        raise SystemExit(f"These are left after rm: {left}")


def _serve(command: Sequence[str], env: Mapping[str, str], model: str) -> None:
    program = shutil.which(command[0]) or command[0]
    words = [program, *command[1:], *_BRIEFLY, "--port", "0"]
    with subprocess.Popen(words, env=env, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            log = ""
            while not (address := re.search(r"Serving .* at (http://\S+)", log)):
                if not (line := server.stderr and server.stderr.readline()):
                    raise SystemExit(f"The server did not start:\n{log}")
                log += line
            for route in ("/v1/models", "/api/tags"):
                _expect(model, _ask(address[1] + route))
            question = {"model": model, "messages": [{"role": "user", "content": _CHAT.splitlines()[0]}]}
            _expect("Paris", _ask(f"{address[1]}/v1/chat/completions", question))
        finally:
            server.terminate()
    if server.returncode:
        raise SystemExit(f"The server ended with status {server.returncode}.")


def _ask(url: str, body: object = None) -> str:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
        return str(reply.read().decode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--source", choices=["wheel", "git", "both"], default="both")
    options = parser.parse_args()
    extras, commands = _readme_commands()
    for source in ("wheel", "git") if options.source == "both" else (options.source,):
        with tempfile.TemporaryDirectory(prefix="quantkit installé ") as folder:
            venv, env = _install(source, extras, options.python, Path(folder))
            _use(venv, env, commands, Path(folder))
            print(f"From {source}, the README's commands work on {_run(venv / 'bin/python', '-V').strip()}.")
            os.chdir(CHECKOUT)


if __name__ == "__main__":
    main()
