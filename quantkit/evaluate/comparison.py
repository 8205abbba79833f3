"""Several files beside their base: size, divergence and speed. One model is loaded at a time."""

import gc
import logging
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from numpy.typing import NDArray

from quantkit.evaluate.perplexity import Prediction, mean_and_error, predictions
from quantkit.evaluate.timing import decode_speeds, prompt_speeds
from quantkit.files import cache_folder
from quantkit.format import GGUFFile
from quantkit.format.room import require_room
from quantkit.format.summary import totals
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.kernels.diagnosis import cpu_name
from quantkit.quantizer.quantization import ProgressBars
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for

PROMPT_TOKENS, DECODE_TOKENS = 512, 128
"""llama-bench's. A shorter chunk lowers them."""
_STEPS_PER_NAT = 2048
"""So 16 bits reach 32 nats below the top logit, and their rounding adds about 1e-8 to a divergence."""


@dataclass(frozen=True)
class Divergence:
    """KL(base || file), in nats. Each `_error` is a standard error."""

    kl_mean: float
    kl_mean_error: float
    kl_p99: float
    kl_worst_chunk: float
    top1_agreement: float
    top1_agreement_error: float


@dataclass(frozen=True)
class Row:
    name: str
    size_bytes: int
    bits_per_weight: float | None
    divergence: Divergence | None
    """None for the base."""
    prompt_tokens_per_s: float | None
    decode_tokens_per_s: float | None
    machine: str


class _BaseLogits:
    """They wait on disk, each as its distance below the top one, and come back a row at a time."""

    def __init__(self, store: IO[bytes], chunks: NDArray[np.int32]) -> None:
        self._store, self._chunks = store, chunks
        self._tops: list[int] = []
        """Rounding could change them."""

    def _predictions(self, engine: Engine, bars: ProgressBars, name: str) -> Iterator[Prediction]:
        with bars(f"Scoring {name}") as advance:
            for done, chunk in enumerate(self._chunks):
                advance(done, len(self._chunks))
                yield from predictions(engine, chunk.tolist())

    def record(self, base: Engine, bars: ProgressBars, name: str) -> None:
        for row in self._predictions(base, bars, name):
            self._tops.append(row.top)
            steps = np.rint(row.shifted * -_STEPS_PER_NAT).clip(max=np.iinfo(np.uint16).max)
            self._store.write(steps.astype(np.uint16).tobytes())

    def divergence_of(self, engine: Engine, bars: ProgressBars, name: str) -> Divergence:
        self._store.seek(0)
        samples = []
        for own, top in zip(self._predictions(engine, bars, name), self._tops, strict=True):
            steps = np.frombuffer(self._store.read(2 * own.shifted.size), np.uint16)
            base = Prediction(steps * np.float32(-1 / _STEPS_PER_NAT))
            samples.append((base.divergence_of(own), own.top == top))
        divergences, agreements = np.array(samples).T
        return Divergence(
            *mean_and_error(divergences),
            float(np.quantile(divergences, 0.99)),
            float(divergences.reshape(len(self._chunks), -1).mean(axis=1).max()),
            *mean_and_error(agreements),
        )


def scored_tokens(count: int, size: int) -> int:
    return count * (size - 1 - size // 2)


@contextmanager
def _room_for(nbytes: int) -> Iterator[IO[bytes]]:
    """In the cache, since the system's folder for temporary files may be in memory."""
    (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
    require_room(folder, nbytes)
    with TemporaryFile(dir=folder) as store:
        yield store


def compare(
    models: Sequence[tuple[str, GGUFFile]],
    chunks: NDArray[np.int32],
    settings: Settings,
    repetitions: int,
    bars: ProgressBars,
) -> list[Row]:
    """The first model is the base, and all have its vocabulary. With no `repetitions`, nothing is timed."""
    count, size = chunks.shape
    logging.getLogger("quantkit").info("Scoring %s chunk(s) of %s tokens.", f"{count:,}", f"{size:,}")

    def row_of(name: str, file: GGUFFile, logits: _BaseLogits, is_base: bool) -> Row:
        engine, divergence = Engine(file, settings), None
        machine = _load(engine, settings)
        if is_base:
            logits.record(engine, bars, name)
        else:
            divergence = logits.divergence_of(engine, bars, name)
        prompt, decode = None, None
        if repetitions:
            with bars(f"Timing {name}") as advance:
                advance(0, 2)
                prompt = statistics.median(prompt_speeds(engine, min(size, PROMPT_TOKENS), repetitions))
                advance(1, 2)
                decode = statistics.median(decode_speeds(engine, min(size, DECODE_TOKENS), repetitions))
        nbytes = sum(shard.stat().st_size for shard in file.shards)
        return Row(name, nbytes, totals(file)[0].bits_per_weight, divergence, prompt, decode, machine)

    rows: list[Row] = []
    vocabulary = Engine(models[0][1], settings).architecture.vocabulary
    with _room_for(2 * vocabulary * scored_tokens(count, size)) as store:
        logits = _BaseLogits(store, chunks)
        for name, file in models:
            gc.collect()  # the last engine's weights must be gone before the next is placed
            rows.append(row_of(name, file, logits, is_base=not rows))
    return rows


def _load(engine: Engine, settings: Settings) -> str:
    """Gives what it runs on."""
    plan, layout = engine.plan_on(gpus := list(gpus_for(settings)))
    engine.run_through(plan)
    threads = settings.threads or usable_cores()
    how = f"{threads} thread{'s' * (threads > 1)}"
    if settings.choice_for(CPU).backend == "reference":
        how = "the reference backend"
    titles = {gpu.device: gpu.title for gpu in gpus} | {CPU: f"{cpu_name()} ({how})"}
    return " and ".join(titles[device] for device in layout.used)
