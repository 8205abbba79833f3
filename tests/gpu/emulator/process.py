"""The sanitized process that runs one device's kernels. `src/device.cpp` has the protocol."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from tests.gpu.emulator.memory import SPAN, Memory
from tests.gpu.emulator.toolchain import device_program

_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:detect_odr_violation=0:print_legend=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


class KernelFaultError(Exception):
    """A kernel has faulted. The message is the report."""


@dataclass(frozen=True)
class Grid:
    blocks: int
    threads: int
    shared_bytes: int
    overlaps: bool
    """It may start while earlier kernels run."""


class DeviceProcess:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._mapped: dict[int, int] = {}
        self._resources = ExitStack()
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [device_program(), str(memory.file), str(memory.base), str(SPAN)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            pass_fds=[memory.file],
            env={**os.environ, **_SANITIZER_OPTIONS, "LD_PRELOAD": ""},
        )
        self._resources.enter_context(self._process)

    def load(self, library: Path) -> tuple[int, int, str]:
        """The module's number, its static shared bytes, and a letter for each parameter of its kernel."""
        number, static_bytes, signature = self._ask(f"load {library}", library).split(" ")
        return int(number), int(static_bytes), signature

    def launch(
        self,
        module: int,
        library: Path,
        grid: Grid,
        slots: Sequence[int],
        reverse: bool,
        guards: Mapping[int, bool],
    ) -> None:
        """`guards` has allocations not to be written before earlier kernels end, and if each may be read."""
        live, commands = self._memory.sizes, []
        if live != self._mapped:
            commands += [f"unmap {start} {size}" for start, size in self._mapped.items() - live.items()]
            commands += [f"map {start} {size}" for start, size in live.items() - self._mapped.items()]
            self._mapped = dict(live)
        commands += [f"guard {start} {readable:d}" for start, readable in guards.items()]
        commands.append(
            "launch " + " ".join(f"{number:d}" for number in (module, *astuple(grid), reverse, *slots))
        )
        self._ask("\n".join(commands), library)

    def _ask(self, commands: str, library: Path) -> str:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(os.fsencode(f"{commands}\n"))
            self._process.stdin.flush()
        if answer := self._process.stdout.readline():
            return answer.decode().rstrip("\n")
        status = self._process.wait()
        self._errors.seek(0)
        report = self._errors.read().decode(errors="replace") or f"The device process ended with {status}."
        raise KernelFaultError(self._explained(report, library.with_suffix(".ii")))

    def _explained(self, report: str, source: Path) -> str:
        """Drop the dump of shadow bytes, and add the allocation and the source lines that are meant."""
        lines = [line for line in report.splitlines() if not re.match(r"(  |=>)0x\w+:|Shadow bytes", line)]
        for address in re.findall(r"ERROR: (?:AddressSanitizer: .*|.* global) address (0x\w+)", report):
            if 0 <= int(address, 16) - self._memory.base < SPAN:
                lines.append(f"The address {self._memory.describe(int(address, 16))}.")
        text = source.read_text(encoding="utf-8").split("\n")
        numbers = dict.fromkeys(map(int, re.findall(r"(?:\.ii:|on line )(\d+)", report)))
        lines += [
            f"{number:6} | {text[number - 1].strip()[:200]}" for number in numbers if number <= len(text)
        ]
        return "\n".join(lines)

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._resources.close()
