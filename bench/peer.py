"""Runs llama.cpp's tools for the quantizing benchmarks. They are slow, so files and figures are kept."""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from bench.common import MODEL_FOLDER, output_of
from bench.texts import has_chats, parsing_special_tokens, rendered

Figures = dict[str, Any]

programs_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "--llama-cpp",
    "programs",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of natively built llama-quantize, llama-imatrix and llama-perplexity.",
)
results_option: Callable[[Callable[..., None]], Callable[..., None]] = click.option(
    "--results",
    type=click.Path(file_okay=False, path_type=Path),
    default=MODEL_FOLDER / "quantize",
    help="Keeps files and figures, so that slow runs are made only once.",
)


def state(*things: object) -> str:
    """Changes when any of the files or values does."""
    states = [
        (str(t.resolve()), t.stat().st_size, t.stat().st_mtime_ns) if isinstance(t, Path) else t
        for t in things
    ]
    return hashlib.sha256(repr(states).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Peer:
    programs: Path
    folder: Path
    threads: int

    def kept(self, name: str, measure: Callable[[], Figures], afresh: bool = False) -> Figures:
        path = self.folder / f"{name}.json"
        if afresh or not path.exists():
            path.write_text(json.dumps(measure()), encoding="utf-8")
        figures: Figures = json.loads(path.read_text(encoding="utf-8"))
        return figures

    def measured(self, command: Sequence[object], **environment: str) -> Figures:
        """Launch to exit. The system keeps no peak of anonymous memory, so it is read every 5 to 100 ms."""
        # An installed package has its bytecode ready, which a checkout may be forbidden to write.
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode")}
        words, env = [str(word) for word in command], os.environ | environment
        os.sync()  # or this run would wait for what the last one left unwritten
        peak, start = 0, time.perf_counter()
        with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log, env=env) as run:
            while not (ended := os.wait4(run.pid, os.WNOHANG))[0]:
                with suppress(OSError, IndexError):  # it has just ended
                    status = Path(f"/proc/{run.pid}/status").read_text()
                    peak = max(peak, 1024 * int(status.split("RssAnon:")[1].split()[0]))
                time.sleep(min(max((time.perf_counter() - start) / 500, 0.005), 0.1))
            wall, (_, exit_status, usage) = time.perf_counter() - start, ended
            log.seek(0)
            said = log.read().decode(errors="replace")[-20000:]
        if exit_status:
            raise click.ClickException(f"{' '.join(words)} failed:\n{said[-2000:]}")
        return {"wall": wall, "cpu": usage.ru_utime + usage.ru_stime, "memory": peak, "said": said}

    def importance(self, model: Path, text: Path, chunks: int) -> tuple[Path, Figures]:
        program = self.programs / "llama-imatrix"
        target = self.folder / f"imatrix-{state(program, model, text, chunks)}.gguf"
        command = [program, "-m", model, "-f", self._plain(text, model), "-o", target, "--no-ppl"]
        command += ["--parse-special", "--no-escape"] if has_chats(text) else []
        return target, self.timed([*command, *self._running(chunks)], target)

    def _plain(self, text: Path, model: Path) -> Path:
        if not has_chats(text):
            return text
        path = self.folder / f"text-{state(text, model)}.txt"
        path.write_text(rendered(text, model), encoding="utf-8")
        return path

    def quantized(
        self, model: Path, recipe: str, importance: Path | None, afresh: bool = False
    ) -> tuple[Path, Figures]:
        program = self.programs / "llama-quantize"
        target = self.folder / f"{recipe}-{state(program, model, importance)}.gguf"
        options = ["--imatrix", importance] if importance else []
        return target, self.timed([program, *options, model, target, recipe, self.threads], target, afresh)

    def timed(self, command: Sequence[object], target: Path, afresh: bool = False, **env: str) -> Figures:
        def measure() -> Figures:
            target.unlink(missing_ok=True)
            return self.measured(command, **env)

        return self.kept(f"{target.stem}-{self.threads}-threads", measure, afresh or not target.exists())

    def _running(self, chunks: int) -> list[object]:
        return ["-c", 512, "-b", 512, "--chunks", chunks, "-t", self.threads]

    def divergence(self, model: Path, base: Path, text: Path, chunks: int, *options: str) -> Figures:
        """The mean KL divergence, as `kl`, its standard `error`, and that of each of the `chunks`.

        Empty if llama.cpp cannot run it.
        """
        logits = self.folder / f"logits-{state(base, text, chunks)}"
        run = [self.programs / "llama-perplexity", *self._running(chunks), "--kl-divergence-base"]
        if not logits.exists():
            copy, partial = logits.with_suffix(".gguf"), logits.with_suffix(".partial")
            with parsing_special_tokens(base, copy) if has_chats(text) else nullcontext(base) as reader:
                output_of(*run, partial, "-m", reader, "-f", self._plain(text, base), "--no-escape")
            partial.replace(logits)

        def measure() -> Figures:
            words = [str(word) for word in (*run, logits, "--kl-divergence", "-m", model, *options)]
            done = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
            return {} if done.returncode else _divergence_in(done.stdout + done.stderr)

        name = f"kl-{state(model, logits, *options)}"
        return self.kept(name, measure) or self.kept(name, measure, afresh=True)


def _divergence_in(said: str) -> Figures:
    """The table has a row for each chunk, with the means so far. Its third figure is the divergence."""
    if not (found := re.search(r"Mean +KLD: +(-?[\d.]+) +± +([\d.]+)", said)):
        return {}
    rows = re.findall(r"^ *(\d+)(?: +\S+ +± +\S+){2} +(\S+) +±", said, re.MULTILINE)
    totals = [0.0, *(int(count) * float(mean) for count, mean in rows)]
    chunks = [after - before for before, after in pairwise(totals)]
    return {"kl": float(found[1]), "error": float(found[2]), "chunks": chunks}


def shown(divergence: Figures) -> str:
    return f"{divergence['kl']:.4f} ± {divergence['error']:.4f}" if divergence else "FAILS in llama.cpp"
