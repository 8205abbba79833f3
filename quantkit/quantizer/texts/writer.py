"""Runs a model to write many chunks at once, in memory that is bounded whatever its depth."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from quantkit.format import GGUFFile, open_gguf
from quantkit.format.output import Output
from quantkit.kernels.backends import Choice
from quantkit.notices import no_notices
from quantkit.quantizer.quantization import ProgressBars, Quantization
from quantkit.quantizer.recipes import RECIPES
from quantkit.quantizer.selection import Selection
from quantkit.quantizer.source import gguf_source
from quantkit.quantizer.texts.writing import Writing
from quantkit.runtime.cache.step import PAGE, pages_for
from quantkit.runtime.devices.device import Capacity, Device
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.caches import caches_of, page_bytes
from quantkit.runtime.placement.hardware import gpus_for, host_memory

_MOST_SEQUENCES = 64
_CACHE_BYTES, _CACHE_WIDTH = 1 << 30, 2048
"""Of keys, values and recurrent state; more for a wider model. A deeper one writes fewer chunks at once."""
WORTH_A_COPY = 0.8


class _MappedEngine(Engine):
    """On the CPU its weights stay in their file, which costs little with many rows in a step."""

    def new_device(
        self,
        choice: Choice | None = None,
        capacity: Capacity | None = None,
        mapped: Collection[str] = (),
        recoded: Collection[str] = (),
    ) -> Device:
        return super().new_device(choice, capacity, self.file.tensors)


def _bytes_of(file: GGUFFile) -> int:
    return sum(tensor.nbytes for tensor in file.tensors.values())


@contextmanager
def quick_copy(file: GGUFFile, settings: Settings, path: Path, bars: ProgressBars) -> Iterator[GGUFFile]:
    """In Q8_0, or in Q4_0 if memory could not hold that, as each step reads every weight. Else itself."""
    with no_notices():
        room = host_memory(None).capacity + sum(gpu.capacity for gpu in gpus_for(settings)) - _CACHE_BYTES
    for recipe in ("Q8_0", "Q4_0"):
        selection = Selection(RECIPES[recipe])
        size = sum(choice.nbytes for choice in selection.choose(file))
        if min(size, _bytes_of(file)) <= max(room, _CACHE_BYTES):
            break
    else:
        logging.getLogger("quantkit").warning(
            "Even at 4 bits %s does not fit in the free memory, so writing its own text will be very slow. "
            "Give it a text file instead.",
            file.path,
        )
    with ExitStack() as cleanup:
        if size < WORTH_A_COPY * _bytes_of(file):
            with bars("Preparing to write") as advance, no_notices():
                Quantization(selection, Output(path)).run(gguf_source(file), settings.threads, advance)
            name, file = file.path, cleanup.enter_context(open_gguf(path))
            file.path = name  # which messages blame
        yield file


def at_once(engine: Engine, chunks: int, tokens: int) -> tuple[int, int]:
    """How many chunks of so many tokens are written together, and the bytes that each takes."""
    page = sum(page_bytes(cache, Capacity(1)) for cache in caches_of(engine.recording.nodes))
    each = page * pages_for(tokens) + engine.state_bytes
    room = _CACHE_BYTES * max(engine.architecture.width, _CACHE_WIDTH) // _CACHE_WIDTH
    rounds = -(-chunks // min(max(room // max(each, 1), 1), _MOST_SEQUENCES))
    return -(-chunks // max(rounds, 1)), each


def write(file: GGUFFile, settings: Settings, jobs: Sequence[Writing], step: Callable[[], None]) -> None:
    """Runs the jobs to their end. `step` is called after each of the model's."""
    settings = replace(settings, ctx_checkpoints=0, cache_type_k=None, cache_type_v=None, swa_full=True)
    pages = sorted((pages_for(job.length) for job in jobs), reverse=True)
    with no_notices():  # the context is that of all sequences together, and may pass the trained one
        sequences, _ = at_once(
            Engine(file, settings), len(jobs), sum(job.length for job in jobs) // len(jobs)
        )
        context = PAGE * (sum(pages[:sequences]) + 1)
        engine = _MappedEngine(file, replace(settings, context=context, parallel=sequences))
    batch = Batch(engine, sequences)
    batch.waiting += jobs
    with file.reading():
        while batch.step():
            step()
