"""python -m fuzz.kills [SCENARIO...] [--random N] [--every N]. Exits 1 if a kill leaves a trusted file.

Each command runs in a forked process, which gets SIGKILL at a random moment or at its nth change to a folder.
What it leaves must be refused, or be wholly the old model or wholly the new one. The same command must then
give the bytes of an undisturbed run, and clear the debris. POSIX only.
"""

import argparse
import hashlib
import importlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from fuzz.scenarios import SCENARIOS, Scenario, start_hub, write_inputs

_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.link", "os.truncate"}
# So that a child's time goes into its work and not into imports.
_PRELOADED = (
    "filelock",
    "quantkit.cli.convert",
    "quantkit.cli.dequant",
    "quantkit.cli.quantize",
    "quantkit.sources.hub",
    "quantkit.sources.origin",
    "quantkit.sources.prepare",
    "quantkit.kernels.cpu.operations",
    "quantkit.runtime.engine",
)


def _die(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _die_at_change(number: int) -> None:
    """Just before the change, or just after a file is opened for writing and so is still empty."""
    changes = count()

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in _CHANGES) and next(changes) == number:
            _die()
        if is_write and next(changes) == number:
            sys.setprofile(_die)

    sys.addaudithook(watch)


class Campaign:
    """Works in the current folder, in `state`, which each trial starts afresh."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._state, self._start = Path("state"), Path("start")
        self.kills, self.faults = 0, 0
        for folder in (self._state, self._start):
            shutil.rmtree(folder, ignore_errors=True)
        (self._state / "out").mkdir(parents=True)
        self._must(scenario.command)
        self._new = self._models()
        assert self._new
        assert all(self._new.values())
        self._forget(keep_kernels=not scenario.compiles)
        if scenario.earlier:
            self._must(scenario.earlier)
        self._old = self._models()
        assert not set(self._old.values()) & set(self._new.values())
        self._state.rename(self._start)
        self._reset()
        began = time.monotonic()
        self._must(scenario.command)
        self.seconds = time.monotonic() - began

    def _forget(self, keep_kernels: bool) -> None:
        for name in ("out", "hub", "cache/models", *(() if keep_kernels else ("cache/kernels",))):
            shutil.rmtree(self._state / name, ignore_errors=True)
        (self._state / "out").mkdir()

    def _reset(self) -> None:
        shutil.rmtree(self._state, ignore_errors=True)
        shutil.copytree(self._start, self._state, symlinks=True)

    def _run(self, command: Sequence[str], inside: Callable[[], None] | None = None, delay: float = 0) -> int:
        if not (child := os.fork()):
            status = 1
            try:
                with open("log", "wb") as log:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
                from quantkit.cli import main

                sys.argv[1:] = command
                if inside:
                    inside()
                main()
            except SystemExit as end:
                status = int(end.code or 0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        if delay:
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _must(self, command: Sequence[str]) -> None:
        if self._run(command):
            raise SystemExit(f"quantkit {' '.join(command)} failed:\n{Path('log').read_text('utf-8')}")

    def _models(self) -> dict[Path, str | None]:
        """For each name that a later run may be given or look up, its model's digest, or None if refused."""
        from quantkit.errors import Error
        from quantkit.format import open_gguf
        from quantkit.sources.cache import cached_model

        def digest(path: Path) -> str | None:
            try:
                with open_gguf(path) as file:
                    return hashlib.sha256(b"".join(shard.read_bytes() for shard in file.shards)).hexdigest()
            except Error:
                return None

        found = {path: digest(path) for path in self._state.glob("out/[!.]*") if path.is_file()}
        cached = filter(None, map(cached_model, self._state.glob("cache/models/*/*/*/*")))
        return found | {path: digest(path) or "trusted by the cache, and unreadable" for path in cached}

    def _fault(self) -> str | None:
        for path, digest in self._models().items():
            if digest and digest not in (self._old.get(path), self._new.get(path)):
                return f"{path} opens, and is neither the old model nor the new one"
        if status := self._run(self._scenario.command):
            return f"the next run ended with {status}: {Path('log').read_text('utf-8')[-300:]}"
        if self._models() != self._new:
            return "the next run gave another result"
        patterns = ("out/.*", "out/*/*", "cache/**/*.partial", "cache/**/*.incomplete")
        debris = [path for pattern in patterns for path in self._state.glob(pattern)]
        return f"the next run left {debris[0]}" if debris else None

    def _trial(self, moment: str, inside: Callable[[], None] | None = None, delay: float = 0) -> bool:
        """False if the command finished first."""
        self._reset()
        if (status := self._run(self._scenario.command, inside, delay)) == 0:
            return False
        self.kills += 1
        if fault := self._fault() if status == -signal.SIGKILL else f"it ended with {status} by itself":
            self.faults += 1
            print(f"  killed {moment}: {fault}", flush=True)
        return status == -signal.SIGKILL

    def kill_at_change(self, number: int) -> bool:
        return self._trial(f"at change {number}", lambda: _die_at_change(number))

    def kill_after(self, seconds: float) -> bool:
        return self._trial(f"after {seconds:.3f} s", delay=seconds)


def _campaign(name: str, options: argparse.Namespace) -> int:
    campaign, rng = Campaign(SCENARIOS[name]), random.Random(options.seed)
    if options.every:
        for number in count(rng.randrange(options.every), options.every):
            if not campaign.kill_at_change(number):
                break
    stepped, reach = campaign.kills, campaign.seconds
    while campaign.kills < stepped + options.random:
        if not campaign.kill_after(delay := rng.uniform(0.001, reach)):
            reach = min(reach, 1.5 * delay)  # the machine was busier when the run was timed
    print(
        f"{name}: {stepped} kills at changes, {campaign.kills - stepped} at random, {campaign.faults} faults",
        flush=True,
    )
    return campaign.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"default: {', '.join(SCENARIOS)}")
    parser.add_argument("--random", type=int, default=50, help="kills at random moments, for each scenario")
    parser.add_argument("--every", type=int, default=1, help="kill at every nth change; 0 for none")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"there is no scenario {min(unknown)}")
    sys.dont_write_bytecode = True  # or that would count as a change
    with (
        tempfile.TemporaryDirectory(prefix="quantkit-kills-") as folder,
        start_hub(Path(folder, "hub")) as url,
    ):
        os.environ.update(
            HF_ENDPOINT=url,
            HF_HOME=f"{folder}/state/hub",
            HF_HUB_CACHE=f"{folder}/state/hub/files",
            HF_HUB_OFFLINE="0",
            HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
            HF_HUB_DISABLE_TELEMETRY="1",
            QUANTKIT_CACHE=f"{folder}/state/cache",
            CUDA_VISIBLE_DEVICES="-1",
            no_proxy="127.0.0.1",
        )
        for module in _PRELOADED:
            importlib.import_module(module)
        # A small download then takes many writes, as a large one does.
        vars(importlib.import_module("huggingface_hub.constants"))["DOWNLOAD_CHUNK_SIZE"] = 1024
        os.chdir(folder)
        write_inputs()
        faults = sum(_campaign(name, options) for name in options.scenarios or SCENARIOS)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
