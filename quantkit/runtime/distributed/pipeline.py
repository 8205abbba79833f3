"""A model's layers over several ranks. Rank 0 has the first layers and the user; the last has the head.

A step goes down the line with its hidden states, and logits come back from the end. Nobody waits for a step
that asks for no logits, so the ranks work on successive chunks of a prompt at once.
"""

import atexit
import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import NoReturn

import numpy as np

from quantkit.errors import ArgumentError, Error, RankError
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.distributed.hosts import Host, deal_layers
from quantkit.runtime.distributed.ranks import Ranks
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for, host_memory
from quantkit.runtime.placement.wording import layers_text
from quantkit.runtime.plan import Plan

_LOG = logging.getLogger("quantkit")
_SAMPLED_BYTES = 4096
_SIZES = 6  # the numbers that open a message; all 0 ends the run


@contextmanager
def telling_the_others(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else repr(error)
        ranks.leave(f"Rank {ranks.rank}, on {ranks.host}, failed: {cause}")
        raise


def join(engine: Engine, settings: Settings, ranks: Ranks) -> None:
    """On rank 0, the engine then runs through all ranks. The others work for it, and exit when it does."""
    host = Host(host_memory(None), list(gpus_for(settings))).part(ranks.local_rank, ranks.local_count)
    said = ranks.gather("hosts", [ranks.host, host.capacities, _terms(engine, settings)])
    names, capacities, terms = zip(*said, strict=True)
    for rank, own in enumerate(terms):
        if differing := [name for name in terms[0] if own.get(name) != terms[0][name]]:
            raise ArgumentError(f"Ranks 0 and {rank} differ in {differing[0]}. Give every rank the same.")
    runs = deal_layers(engine, settings, capacities)
    if ranks.rank == 0:
        for rank, (name, layers) in enumerate(zip(names, runs, strict=True)):
            _LOG.info("Rank %d, on %s, has %s.", rank, name, layers_text(layers))
    plan, layout = engine.plan_on(host.gpus, host.ram, runs[ranks.rank])
    rows, homes = min(ranks.gather("rows", plan.rows)), layout.homes
    ranks.connect(*(None if home == CPU else int(home.partition(":")[2]) for home in (homes[0], homes[-1])))
    stage = Stage(plan, ranks, rows, engine.architecture.width, engine.recording.output.width)
    if ranks.rank:
        stage.follow()
    atexit.register(stage.dismiss)
    engine.run_through(stage)


def _terms(engine: Engine, settings: Settings) -> dict[str, object]:
    """What the ranks must agree on. Two tunings of one model have the same header, so weights are sampled."""
    digest, tensors = hashlib.sha256(), sorted(engine.file.tensors.items())
    digest.update(repr([(name, tensor.type, tensor.shape) for name, tensor in tensors]).encode())
    for _, tensor in tensors[:: max(len(tensors) // 3, 1)]:
        digest.update(tensor.data.reshape(-1)[:_SAMPLED_BYTES].tobytes())
        tensor.release(0, _SAMPLED_BYTES)
    rope = [settings.rope_scaling, settings.rope_scale, settings.yarn_orig_ctx, settings.rope_freq_base]
    return {
        "their versions of quantkit": version("quantkit"),
        "their models": digest.hexdigest(),
        "the context (-c)": engine.context,
        "the number of snapshots (-ctxcp, -cram, -np)": engine.state_slots,
        "the RoPE options": rope,
        "--pooling": engine.pooling and engine.pooling.kind,
        "--rank-split": settings.rank_shares,
    }


class Stage:
    """One rank's layers, between its neighbours."""

    def __init__(self, plan: Plan, ranks: Ranks, rows: int, width: int, vocabulary: int) -> None:
        self.rows = rows
        self._plan, self._ranks, self._width, self._vocabulary = plan, ranks, width, vocabulary
        self._before, self._after = ((ranks.rank + move) % ranks.count for move in (-1, 1))
        self._copies: list[list[int]] = []
        """Of pages. They travel with the next step."""

    def copy_page(self, source: int, target: int) -> None:
        self._plan.copy_page(source, target)
        self._copies.append([source, target])

    def run(self, step: Step) -> Floats:
        """For rank 0. Asking and hearing back are one task, so an interrupt leaves no logits on the way."""
        hidden, logits = self._plan.run(step), np.empty((len(step.logit_rows), self._vocabulary), np.float32)
        copies, self._copies = self._copies, []
        self._ranks.call(partial(self._ask, step, hidden, copies, logits))
        return logits

    def _ask(self, step: Step, hidden: Floats, copies: list[list[int]], logits: Floats) -> None:
        self._send(step, hidden, copies)
        if len(logits):
            self._ranks.receive(logits, self._before)

    def follow(self) -> NoReturn:
        ranks = self._ranks
        while received := ranks.call(self._receive):
            step, hidden, copies = received
            for source, target in copies:
                self._plan.copy_page(source, target)
            result = self._plan.run(step, hidden)
            if self._after:
                ranks.call(partial(self._send, step, result, copies))
            elif len(result):
                ranks.call(partial(ranks.send, np.ascontiguousarray(result), 0))
        ranks.call(self._send_end)
        ranks.leave()
        raise SystemExit(0)

    def dismiss(self) -> None:
        """The word goes all the way round, so that rank 0, which may hold the store, is the last to go."""
        with suppress(RankError):
            self._ranks.call(self._send_end)
            self._ranks.call(self._receive)
        self._ranks.leave()

    def _send(self, step: Step, hidden: Floats, copies: list[list[int]]) -> None:
        tables = [step.pages, step.state_runs, np.array(copies, np.int64)]
        numbers = [step.tokens, step.positions, step.sequences, step.logit_rows, *tables]
        sizes = [len(step.tokens), len(step.logit_rows), *step.pages.shape, len(step.state_runs), len(copies)]
        for array in (np.array(sizes, np.int64), np.concatenate(numbers, None), np.ascontiguousarray(hidden)):
            self._ranks.send(array, self._after)

    def _send_end(self) -> None:
        self._ranks.send(np.zeros(_SIZES, np.int64), self._after)

    def _receive(self) -> tuple[Step, Floats, list[list[int]]] | None:
        receive = partial(self._ranks.receive, source=self._before)
        rows, logit_rows, sequences, pages, run_count, copied = receive(np.empty(_SIZES, np.int64)).tolist()
        if not rows:
            return None
        *cuts, total = np.cumsum([rows, rows, rows, logit_rows, sequences * pages, 4 * run_count, 2 * copied])
        numbers = receive(np.empty(total, np.int64))
        tokens, positions, owners, wanted, table, runs, copies = np.split(numbers, cuts)
        step = Step(tokens, positions, owners, table.reshape(sequences, pages), wanted, runs.reshape(-1, 4))
        return step, receive(np.empty((rows, self._width), np.float32)), copies.reshape(-1, 2).tolist()
