"""Takes chunks of tokens through a model and back, a layer at a time."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.errors import NumericError
from quantkit.format import GGUFFile
from quantkit.graph.recording import Recording
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.matrices import Matrices
from quantkit.quantizer.gradients.passes import Observer, Pass
from quantkit.quantizer.gradients.rules import RULES, Tape
from quantkit.quantizer.gradients.scratch import mapped_zeros
from quantkit.runtime.cache.step import OneSequence, pages_for

Tokens: TypeAlias = NDArray[np.int32]
Loss: TypeAlias = Callable[[int, slice, Floats], Floats]
"""Given a chunk's number, some of its rows and their logits, it gives the logits' gradient."""

_HEAD_ROWS = 128


class Layered(Protocol):
    """See `Trial`."""

    @property
    def file(self) -> GGUFFile: ...
    @property
    def layer_count(self) -> int: ...
    @property
    def threads(self) -> int: ...
    @property
    def matrices(self) -> Collection[str]: ...

    def recording(self, layer: int) -> Recording: ...


def lacking_rules(model: Layered) -> list[str]:
    """The kinds of node that cannot be differentiated. It reads only the headers."""
    kinds = {
        type(node) for layer in range(-1, model.layer_count + 1) for node in model.recording(layer).nodes
    }
    return sorted(kind.__name__ for kind in kinds - RULES.keys())


def states_bytes(model: Layered, tokens: int) -> int:
    """Of the temporary file in which a backward pass keeps every layer's hidden states."""
    return 4 * (model.layer_count + 1) * tokens * model.recording(-1).output.width


class Network:
    def __init__(self, model: Layered, matrices: Matrices, folder: Path, tape_bytes: int = 0) -> None:
        """The last layers keep their tapes, as far as `tape_bytes` go. The others are computed twice."""
        self._path, self._matrices, self._folder = model.file.path, matrices, folder
        *self._layers, self._head = (model.recording(layer) for layer in range(-1, model.layer_count + 1))
        self._tape_bytes = tape_bytes
        self._states: Floats = np.empty(0, np.float32)
        """What leaves each layer, [layers, chunks, rows, width]. On the way back, its gradient."""

    def logits(self, tokens: Tokens) -> Iterator[tuple[slice, Floats]]:
        """Of one chunk, some rows at a time."""
        (run,) = self._passes(tokens[None], Observer())
        hidden = None
        for recording in self._layers:
            hidden = Tape(run, recording, hidden).output
            self._matrices.release()
        assert hidden is not None
        yield from ((rows, tape.output) for rows, tape in self._head_tapes(run, hidden))
        self._matrices.release()

    def differentiate(
        self,
        chunks: Tokens,
        loss: Loss,
        observer: Observer,
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        runs, count = self._passes(chunks, observer), len(self._layers)
        if self._states.shape != (shape := (count, *chunks.shape, self._layers[0].output.width)):
            self._states = mapped_zeros(self._folder, shape, np.float32)
        states, tapes = self._states, dict[tuple[int, int], Tape]()
        needs = np.cumsum([_tape_values(one) for one in self._layers[::-1]])[::-1] * 4 * chunks.size

        def tape_of(layer: int, run: Pass) -> Tape:
            return Tape(run, self._layers[layer], states[layer - 1, run.chunk].copy() if layer else None)

        for layer in range(count):
            progress(layer, 4 * count)
            for run in runs:
                tape = tape_of(layer, run)
                states[layer, run.chunk] = tape.output
                if needs[layer] <= self._tape_bytes:
                    tapes[layer, run.chunk] = tape
            self._matrices.release()
        for run, gradient in zip(runs, states[-1], strict=True):
            for rows, tape in self._head_tapes(run, gradient.copy()):
                gradient[rows] = tape.back(loss(run.chunk, rows, tape.output))
        for layer in reversed(range(count)):
            self._matrices.release()
            for run, gradient in zip(runs, states[-1], strict=True):
                tape = tapes.pop(key) if (key := (layer, run.chunk)) in tapes else tape_of(layer, run)
                if (found := tape.back(gradient.copy())) is not None:
                    gradient[:] = found
            progress(4 * count - 3 * layer, 4 * count)

    def _passes(self, chunks: Tokens, observer: Observer) -> list[Pass]:
        steps = OneSequence(pages_for(chunks.shape[1]))
        return [
            Pass(self._matrices, observer, index, steps.step(tokens.tolist(), 0, slice(None)))
            for index, tokens in enumerate(chunks)
        ]

    def _head_tapes(self, run: Pass, hidden: Floats) -> Iterator[tuple[slice, Tape]]:
        for first in range(0, len(hidden), _HEAD_ROWS):
            rows = slice(first, first + _HEAD_ROWS)
            step = replace(run.step, tokens=run.step.tokens[rows], positions=run.step.positions[rows])
            tape = Tape(replace(run, step=step), self._head, hidden[rows])
            if not np.isfinite(tape.output).all():
                raise NumericError(
                    f"{self._path} computes NaN or infinity. Its weights are probably damaged: scan them "
                    "with `quantkit inspect --check`."
                )
            yield rows, tape


def _tape_values(recording: Recording) -> int:
    """About how many a tape holds for each row."""
    total = 0
    for node in recording.nodes:
        if isinstance(node, graph.Experts):
            total += node.router.used * (sum(node.projections.values()) + node.inner_width + node.width)
        total += 0 if isinstance(node, graph.Vector) else node.width * (8 if node.state else 2)
    return total
