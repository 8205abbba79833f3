"""Encodes a model layer by layer, so that each matrix's output stays near the exact model's.

The text goes through the exact model and through the model as quantized so far. A matrix is rounded for
the inputs that it gets in the latter. If it adds to the hidden state, it is first corrected by least squares
for as much of the gap between the two as its inputs reveal.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Columns, Matmul, Node
from quantkit.graph.weights import Weight
from quantkit.quantizer.algebra import ALONE, Workers, started_workers
from quantkit.quantizer.calibrated.hessian import Sums, output_error
from quantkit.quantizer.calibrated.inputs import Input, gather, inputs_of
from quantkit.quantizer.calibrated.layers import Layer, Trial
from quantkit.quantizer.calibrated.matrices import Band, bands_of
from quantkit.quantizer.calibrated.resume import Arrays, Records
from quantkit.quantizer.calibrated.scores import ScoreGradients
from quantkit.quantizer.encoders import encode, floats_of
from quantkit.quantizer.error_sample import RelativeError, sampled_rows
from quantkit.quantizer.importance import warn_of_unreached
from quantkit.quantizer.quantization import Finished
from quantkit.quantizer.roles import Role
from quantkit.quantizer.rounding import Nesting, Rounder, nesting_of
from quantkit.quantizer.row_feedback import encode_rows_in_turn
from quantkit.quantizer.selection import Choice
from quantkit.quantizer.source import Source
from quantkit.reference.types import GGMLType
from quantkit.runtime.devices.device import Floats

_LOG = logging.getLogger("quantkit")
_PILOT_ROWS = 16
MOST_KEPT = 1 << 28
"""Values of a writer's input. More are computed twice."""
_ERRORS, _UNREACHED = "errors of ", "unreached"


def _plainly_encoded(ggml_type: GGMLType, band: Band) -> NDArray[np.uint8]:
    return encode(band.read(), ggml_type)


@dataclass(frozen=True)
class _Encoded:
    data: NDArray[np.uint8]
    squares: NDArray[np.float64]
    """Of a sample of rows: their errors and values, then the same of their outputs."""


class Compensation:
    def __init__(self, trial: Trial, source: Source, choices: Sequence[Choice], records: Records) -> None:
        self._trial, self._source, self._records = trial, source, records
        self._types = {choice.tensor.name: choice.ggml_type for choice in choices if choice.uses_importance}
        self._finished: dict[str, Finished] = {}
        self._unreached: dict[int, list[int]] = {}

    def run(self, progress: Callable[[int, int], None]) -> dict[str, Finished]:
        """Gives the tensors that it has encoded, which stay in the records until they are written."""
        trial, (count, size) = self._trial, self._trial.chunks.shape
        _LOG.info(
            "Compensating errors on %s chunk(s) of %s tokens.", f"{count - trial.openings:,}", f"{size:,}"
        )
        with started_workers(trial.threads) as workers:
            gradients = ScoreGradients(trial, self._types, self._records)
            gradients.sample(workers)
            first, streams = self._resumed() or (0, self._embedded(workers))
            for index in range(first, trial.layer_count + 1):
                progress(index, trial.layer_count + 1)
                layer = Layer(trial, index, workers)
                record = _LayerWork(layer, self._source, self._types, gradients, workers, **streams).finish()
                self._source.header.check_unchanged()
                self._records.save(f"layer-{index}", record)
                self._note(index, record)
                del layer, record  # before the next layer is loaded
                self._records.offer_snapshot(index + 1, streams)
        warn_of_unreached([(f"blk.{index}", one) for index, own in self._unreached.items() for one in own])
        return self._finished

    def _resumed(self) -> tuple[int, dict[str, Floats]] | None:
        if (snapshot := self._records.snapshot()) is None:
            return None
        for index in range(snapshot[0]):
            if (record := self._records.load(f"layer-{index}")) is None:
                _LOG.warning("%s is damaged, so the work starts again.", self._records.folder)
                return None
            self._note(index, record)
        _LOG.info("Resuming after %d layer(s), from %s.", snapshot[0], self._records.folder)
        return snapshot

    def _embedded(self, workers: Workers) -> dict[str, Floats]:
        layer = Layer(self._trial, -1, workers)
        exact = layer.embed(self._trial.chunks)
        for name in layer.matrices:
            # One that is also the head is encoded last, when its inputs are known.
            if name in self._types and self._trial.matrices[name].role is Role.EMBEDDING:
                ggml_type, (bands,) = self._types[name], bands_of(self._source, name)
                parts = workers.map(partial(_plainly_encoded, ggml_type), bands)
                layer.replace(name, Weight(np.concatenate(parts), ggml_type))
        return {"exact": exact, "rounded": layer.embed(self._trial.chunks)}

    def _note(self, index: int, record: Arrays) -> None:
        self._unreached[index] = record[_UNREACHED].tolist() if _UNREACHED in record else []
        for name in record.keys() & self._types.keys():
            errors, values, output_errors, outputs = record[_ERRORS + name].tolist()
            error = RelativeError(errors / (values or 1.0), output_errors / (outputs or 1.0))
            self._finished[name] = Finished(partial(self._stored, index, name), error)

    def _stored(self, index: int, name: str) -> Iterator[NDArray[np.uint8]]:
        yield self._records.require(f"layer-{index}", name)


class _LayerWork:
    """Encodes one layer, and advances both sets of hidden states through it."""

    def __init__(
        self,
        layer: Layer,
        source: Source,
        types: Mapping[str, GGMLType],
        gradients: ScoreGradients,
        workers: Workers,
        exact: Floats,
        rounded: Floats,
    ) -> None:
        self._source, self._types, self._gradients = source, types, gradients
        self._layer, self._workers, self._exact, self._rounded = layer, workers, exact, rounded
        self._record: dict[str, NDArray[np.generic]] = {}

    def finish(self) -> Arrays:
        layer = self._layer
        inputs = inputs_of(layer, self._types, self._workers)
        goals = {} if layer.is_head else self._run_exact([one.writer for one in inputs if one.writer])
        while inputs:  # each one's samples are freed once it is done
            writer = inputs[0].writer
            self._keep_input(writer)
            self._encode_readers(inputs.pop(0), goals)
            if writer and writer is not layer.output:
                layer.remember(writer, self._rounded, room=goals.pop(writer))
                layer.known.pop(writer.x, None)
        if not layer.is_head:
            layer.advance(self._rounded)
        return self._record

    def _keep_input(self, writer: Node | None) -> None:
        """A writer runs before it is rounded and after. What leads up to it need run only once."""
        tokens = self._rounded[..., 0].size
        x = writer.x if isinstance(writer, Matmul) else None
        if x and x.inputs and not isinstance(x, Columns) and tokens * x.width <= MOST_KEPT:
            self._layer.remember(x, self._rounded)

    def _run_exact(self, writers: list[Node]) -> dict[Node | None, Floats]:
        """Gives the exact hidden states that follow each writer."""
        goals = {node: np.empty((*self._exact.shape[:2], node.width), np.float32) for node in writers}
        goals[self._layer.output] = self._exact
        for index, found in enumerate(self._layer.watch(self._exact, list(goals))):
            for goal, rows in zip(goals.values(), found, strict=True):
                goal[index] = rows
        return dict(goals.items())

    def _encode_readers(self, shared: Input, goals: Mapping[Node | None, Floats]) -> None:
        gather(self._layer, self._rounded, [shared], goals.get(shared.writer))
        if len(unreached := np.flatnonzero(shared.uses() == 0)) and shared.members > 1:
            self._record[_UNREACHED] = unreached
        bands = {name: bands_of(self._source, name) for name in shared.names}
        # Threads take whole members if there are several, and else bands of rows.
        outer, inner = (self._workers, ALONE) if shared.members > 1 else (ALONE, self._workers)
        members = outer.map(
            lambda index: self._encode(
                {n: own[index] for n, own in bands.items()}, shared.sums(index), inner
            ),
            range(shared.members),
        )
        for name in bands:
            self._keep(name, [part for member in members for part in member[name]])

    def _encode(
        self, bands: dict[str, list[Band]], sums: Sums, workers: Workers
    ) -> dict[str, list[_Encoded]]:
        hessian, pull = sums.hessian(), sums.pull()
        gradients = {name: self._gradients.of(name) for name in bands}
        nestings = dict.fromkeys(nesting_of(self._types[name]) for name in bands)
        rounders: dict[Nesting, Rounder] = {
            nesting: Rounder(hessian, nesting, workers) for nesting in nestings
        }

        def encode_band(job: tuple[str, Band]) -> _Encoded:
            name, band = job
            ggml_type, values = self._types[name], band.read()
            rounder = rounders[nesting_of(ggml_type)]
            if pull is not None:
                values = values + rounder.solve(pull[band.rows.start % len(pull) :][: len(values)])
            with band.pieces[0].blamed():
                enlarged = values * _makeup_gain(values, ggml_type, rounder, hessian)
                if (own := gradients[name]) is None:
                    data = rounder.encode(enlarged, ggml_type)
                else:
                    data = encode_rows_in_turn(rounder, enlarged, ggml_type, own[:, band.rows])
            rows = sampled_rows(band.rows, self._source.header.tensors[name].size)
            misses = floats_of(data[rows].copy(), ggml_type) - values[rows]
            plain = [np.square(part, dtype=np.float64).sum() for part in (misses, values[rows])]
            return _Encoded(
                data, np.array(plain + [output_error(part, hessian) for part in (misses, values[rows])])
            )

        done = iter(workers.map(encode_band, [(name, band) for name, own in bands.items() for band in own]))
        return {name: list(islice(done, len(own))) for name, own in bands.items()}

    def _keep(self, name: str, parts: list[_Encoded]) -> None:
        data = self._record[name] = np.concatenate([part.data for part in parts])
        self._record[_ERRORS + name] = np.sum([part.squares for part in parts], axis=0)
        self._layer.replace(name, Weight(data, self._types[name]))


def _makeup_gain(values: Floats, ggml_type: GGMLType, rounder: Rounder, hessian: Floats) -> np.float32:
    """Rounding that loses a share of the output's energy also shrinks it by that share. A few rows tell it.

    Unlike noise, shrinking points the same way in every matrix, so it adds up.
    """
    rows = values[:: -(-len(values) // _PILOT_ROWS)]
    lost = output_error(floats_of(rounder.encode(rows, ggml_type), ggml_type) - rows, hessian)
    return np.float32(1 + min(lost / (output_error(rows, hessian) or 1.0), 0.3))
