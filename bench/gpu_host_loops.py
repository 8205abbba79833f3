"""The process of `bench.gpu_host` that generates. It measures whichever checkout it is started in."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import quantkit
from quantkit.format import open_gguf
from quantkit.kernels.gpu.driver import Driver
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.generate.model import Model
from quantkit.runtime.generate.sampler import Sampler
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.settings import Settings
from quantkit.serve.generation import Generation, Rules
from tests.gpu.cards import card
from tests.gpu.emulator import Memory, register_kernel
from tests.gpu.emulator.images import EmulatedCompiler

ROWS = (1, 4, 16, 64)
# With a seed nothing is drafted, so each step has one row for each reply.
SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "top-k": {"seed": 1}}

_WARM_STEPS, _ROUNDS, _STEPS = 6, 5, 4
_TOKENS = 2 * _WARM_STEPS + _ROUNDS * _STEPS
_COUNTED = {"cuMemcpyHtoDAsync_v2": "up", "cuMemcpyDtoHAsync_v2": "down"}


@contextmanager
def _counting() -> Iterator[Counter[str]]:
    counts, call = Counter[str](), Driver.call

    def counted(driver: Driver, name: str, *arguments: Any) -> None:
        start = time.thread_time_ns()
        call(driver, name, *arguments)
        counts["launches"] += "Launch" in name
        if name in _COUNTED:
            counts[_COUNTED[name]] += arguments[2]
        counts["driver"] += time.thread_time_ns() - start

    with patch.object(Driver, "call", counted):
        yield counts


@contextmanager
def _idle_card() -> Iterator[None]:
    """Its memory holds random floats, which no kernel changes, so they are the logits too."""
    allocate, noise = Memory.allocate, np.random.default_rng(0).normal(0, 2, 1 << 20).astype(np.float32)

    def allocate_noise(memory: Memory, size: int, *, fill: bool) -> int:
        address = allocate(memory, size, fill=False)
        memory.view(address, size)[:] = np.resize(noise.view(np.uint8), size)
        return address

    idle, listing = register_kernel(lambda *_: None), register_kernel(_list_best)
    with (
        patch.object(EmulatedCompiler, "image", lambda _, one: listing if one.name == "shortlist" else idle),
        patch.object(Memory, "allocate", allocate_noise),
        card("cuda", 80, real=False, processors=46),
    ):
        yield


@cache
def _best(memory: Memory, address: int, width: int, count: int) -> np.typing.NDArray[np.intp]:
    return np.sort(np.argsort(-memory.view(address, 4 * width).view(np.float32))[:count])


def _list_best(blocks: int, slots: list[int], memory: Memory) -> None:
    """Stands in for `shortlist.cu`, which is too slow to emulate at this size. It takes no edits."""
    from quantkit.reference.shortlists import Draw, Request, shortlist_of

    answers, _, _, _, logits, stride, _, requests, _, parts, _ = slots
    for row, words in enumerate(memory.view(requests, 40 * blocks // parts).view(np.int32).reshape(-1, 10)):
        (count, width, _, _, place), address = words[:5].tolist(), logits + 4 * row * stride
        top_p, least_gap, temperature, uniform = words[6:].view(np.float32).tolist()
        draw = Draw(top_p, np.exp(least_gap), temperature, uniform) if temperature else None
        ids = _best(memory, address, width, count)
        scores = memory.view(address, 4 * width).view(np.float32)[ids]
        token = ids[shortlist_of(scores, Request(count, count, None, draw)).token]
        answer = np.concatenate([[2 if draw else 1, token, 0], ids, scores.view(np.int32)])
        memory.view(answers + 4 * place, 4 * len(answer)).view(np.int32)[:] = answer


def _stepper(engine: Engine, model: Model, rows: int, options: dict[str, Any]) -> Callable[[], object]:
    """One row goes the way of `run` and the Python API, and more go the server's."""
    if rows == 1:
        return partial(next, model.complete("the", max_tokens=4 * _TOKENS, **options))
    batch = Batch(engine, rows)
    for number in range(rows):
        rules = Rules(Sampling().but(options), _TOKENS, stop_ids=())
        batch.waiting.append(Generation([1, 3 + number], model.tokenizer, rules))
    return batch.step


def _measure(step: Callable[[], object], counts: Counter[str], tokens: Callable[[], int]) -> dict[str, float]:
    """For each token. The time is this thread's outside the driver, in the quickest round, as is `wall`."""
    for _ in range(_WARM_STEPS):
        step()
    first, before, micros, walls = tokens(), counts.copy(), [], []
    for _ in range(_ROUNDS):
        done, start, clock = tokens(), time.thread_time_ns() - counts["driver"], time.perf_counter()
        for _ in range(_STEPS):
            step()
        micros.append((time.thread_time_ns() - counts["driver"] - start) / 1000 / (tokens() - done))
        walls.append((time.perf_counter() - clock) * 1e6 / (tokens() - done))
    made = {name: (counts[name] - before[name]) / (tokens() - first) for name in ("launches", "up", "down")}
    return made | {"micros": min(micros), "wall": min(walls)}


def main(path: str, is_real: bool) -> None:
    assert Path(quantkit.__file__).resolve().parents[1] == Path.cwd().resolve()
    chosen, choose, results = [0], Sampler.choose, {}

    def counted_choice(*arguments: Any) -> int:
        chosen[0] += 1
        return choose(*arguments)

    with ExitStack() as stack:
        if not is_real:
            stack.enter_context(_idle_card())
        counts = stack.enter_context(_counting())
        stack.enter_context(patch.object(Sampler, "choose", counted_choice))
        engine = Engine(open_gguf(path), Settings(device="cuda", context=8192, parallel=ROWS[-1]))
        model = Model(engine)
        for rows in ROWS:
            for name, options in SAMPLINGS.items():
                step = _stepper(engine, model, rows, options)
                results[f"{rows} {name}"] = _measure(step, counts, lambda: chosen[0])
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2] == "real")
