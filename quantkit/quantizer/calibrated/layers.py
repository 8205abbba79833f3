"""Runs a model one part at a time, over hidden states that the caller keeps: [sequences, tokens, width]."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.errors import NumericError
from quantkit.format import GGUFFile
from quantkit.graph import Node
from quantkit.graph.derived import source_of
from quantkit.graph.recording import Recording, Segment
from quantkit.graph.weights import Weight
from quantkit.kernels.cpu.parallel.machine import usable_cores
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.encoders import encode, floats_of
from quantkit.quantizer.roles import places
from quantkit.quantizer.source import Piece, gguf_source
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import OneSequence, first_step, pages_for
from quantkit.runtime.devices.device import Floats, Taps
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings

Q8_0 = type_named("Q8_0")
Tokens = NDArray[np.int32]
Watched = Node | str
"""A node's result, or the input of the weight of that name."""


def _keep(kept: list[Floats], rows: Floats) -> None:
    kept.append(rows.copy())


def _needed(ends: Iterable[Node], known: Collection[Node]) -> set[Node]:
    """The nodes that `ends` depend on, and themselves, back to those that are `known`."""
    found, pending = set[Node](), list(ends)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in known else node.inputs
    return found


class Trial:
    """A model and the tokens to run it on. Construction loads no weight."""

    def __init__(self, file: GGUFFile, settings: Settings, chunks: Tokens, openings: int = 0) -> None:
        """In the first `openings` chunks, each token is a sequence of its own."""
        self.file, self.settings, self.engine = file, settings, Engine(file, settings)
        self.chunks, self.openings = chunks, openings
        whole = self.engine.architecture
        self._architecture = whole.layer_by_layer() if hasattr(whole, "layer_by_layer") else whole
        """One whose layers share more than the hidden state has a form that carries that along."""
        self.layer_count = whole.layer_count
        self.matrices = places(file, has_importance=True)
        self.embedding = next(n.weight for n in self.engine.recording.nodes if isinstance(n, graph.Embedding))
        self.threads = settings.threads or usable_cores()

    def running(self) -> set[str]:
        """The tensors that the text passes through."""
        return {source_of(name) for node in self.engine.recording.nodes for name in node.weights}

    def recording(self, layer: int) -> Recording:
        """Layer -1 is the embedding, and `layer_count` the head."""
        is_head = layer == self.layer_count
        layers = range(0) if layer < 0 or is_head else range(layer, layer + 1)
        return Recording(self._architecture, self.engine.ops, layers, embed=layer < 0, head=is_head)


class Layer:
    """Holds one layer's weights on a device, with its matrices in Q8_0: as good as exact, and quicker."""

    def __init__(self, trial: Trial, index: int, workers: Workers) -> None:
        self._trial, self._device = trial, trial.engine.new_device()
        self.recording = trial.recording(index)
        self.output, self.is_head = self.recording.output, index == trial.layer_count
        names = dict.fromkeys(source_of(name) for node in self.recording.nodes for name in node.weights)
        self.matrices = [name for name in names if name in trial.matrices]
        self.weights: dict[str, Weight] = {}
        """Those in Q8_0, before any was replaced."""
        self.known: dict[Node, Floats] = {}
        """Results for the sequences that will be watched, so that runs need not start from the beginning."""
        for name in self.matrices:
            if trial.file.tensors[name].shape[-1] % Q8_0.block_size == 0:
                parts = workers.map(_in_q8_0, gguf_source(trial.file).pieces(name))
                self.weights[name] = Weight(np.concatenate(parts), Q8_0)
                self.replace(name, self.weights[name])

    def replace(self, name: str, weight: Weight) -> None:
        self._device.replace_weight(name, weight)

    def vector(self, name: str) -> Floats:
        return self._device.weight(name).decoded()

    def embed(self, tokens: Tokens) -> Floats:
        return np.stack([rows for (rows,) in self.watch(tokens, [self.output], tokens)])

    def advance(self, hidden: Floats, tokens: Tokens | None = None) -> None:
        """Replace hidden states with the layer's output."""
        for index, (rows,) in enumerate(self.watch(hidden, [self.output], tokens)):
            hidden[index] = rows

    def remember(self, node: Node, hidden: Floats, room: Floats | None = None) -> None:
        """Make a node `known`. The weights before it must be final."""
        kept = np.empty((*hidden.shape[:2], node.width), np.float32) if room is None else room
        for index, (rows,) in enumerate(self.watch(hidden, [node])):
            kept[index] = rows
        self.known[node] = kept

    def after_first_tokens(self, rows: Floats | Tokens, tokens: Tokens) -> Floats:
        """The layer's output for tokens, or their hidden states, that each start a sequence."""
        return next(self.watch(rows[None], [self.output], tokens[None], openings=1))[0]

    def watch(
        self,
        sequences: Floats | Tokens | Sequence[Floats],
        watched: Sequence[Watched],
        tokens: Tokens | None = None,
        openings: int = 0,
    ) -> Iterator[list[Floats]]:
        """For each sequence, all rows of what is `watched`. Nothing is computed that they do not need.

        The sequences come from `tokens`, or else from the trial's chunks. Some layers read those too.
        """
        tokens = self._trial.chunks if tokens is None else tokens
        found: dict[Watched, list[Floats]] = {key: [] for key in watched}
        hidden, names = self.recording.hidden, [key for key in found if isinstance(key, str)]
        ends = [node for node in self.recording.nodes if node in found or set(names) & set(node.weights)]
        needed = _needed(ends, self.known)
        known = {node: rows for node, rows in self.known.items() if node in needed}
        nodes = [node for node in self.recording.nodes if node in needed and node not in known]
        outputs = tuple(node for node in nodes if node in found)
        made = [node for node in self.recording.inputs if node in needed or node in found]
        inputs = tuple(x for x in (hidden, *made, *known) if x and (x is hidden or x in needed))
        segment = Segment(inputs, tuple(nodes), outputs, frozenset(graph.logit_nodes(nodes)))
        taps: Taps = {name: partial(_keep, found[name]) for name in names}
        program = self._device.load([segment], taps)
        pages, rows_in_step = pages_for(self._trial.engine.context), self._device.capacity.rows
        steps = OneSequence(pages)
        for index, sequence in enumerate(sequences):
            are_apart = index < (openings or self._trial.openings)
            most = min(pages, rows_in_step) if are_apart else rows_in_step
            for first in range(0, len(sequence), most):
                part = sequence[first : first + most]
                ids = [0] * len(part) if self.is_head else tokens[index, first : first + len(part)].tolist()
                step = first_step(ids) if are_apart else steps.step(ids, first, slice(None))
                given: dict[Node, Floats] = {node: node.make(step, self._device.weights) for node in made}
                given |= {hidden: np.array(part, np.float32)} if hidden else {}
                given |= {node: rows[index, first : first + most] for node, rows in known.items()}
                for node in given.keys() & found.keys():  # BERT's matrices read `hidden` itself
                    found[node].append(given[node])
                program.begin(step)
                program.run(0, [given[x] for x in inputs])
                for node, rows in zip(outputs, program.fetch(0), strict=True):
                    found[node].append(rows)
            joined = {key: self._finite(np.concatenate(parts)) for key, parts in found.items()}
            for parts in found.values():
                parts.clear()
            yield [joined[key] for key in watched]

    def _finite(self, rows: Floats) -> Floats:
        if not np.isfinite(rows).all():
            raise NumericError(
                f"{self._trial.file.path} computes NaN or infinity near {self.matrices[0]}. Its weights are "
                "probably damaged: scan them with `quantkit inspect --check`."
            )
        return rows


def _in_q8_0(piece: Piece) -> NDArray[np.uint8]:
    with piece.blamed():
        data, stored = piece.read()
        return data if stored == Q8_0 else encode(floats_of(data, stored), Q8_0)
