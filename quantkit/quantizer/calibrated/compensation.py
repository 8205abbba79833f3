"""Encodes a model layer by layer, so that each matrix's output stays near the exact model's.

The text goes through the exact model and through the model as quantized so far. A plain matrix is rounded for
the inputs that it gets in the latter. If it adds to the hidden state, it is first corrected by least squares
for as much of the gap between the two as its inputs reveal.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import StorageError
from quantkit.quantizer.calibrated.algebra import ALONE, Workers, started_workers
from quantkit.quantizer.calibrated.layers import Layer, Trial, Watched
from quantkit.quantizer.calibrated.matrices import Band, bands_of
from quantkit.quantizer.calibrated.moments import (
    _K,
    Inputs,
    Shared,
    Stack,
    Sums,
    Total,
    output_error,
    per_norm,
)
from quantkit.quantizer.calibrated.resume import Arrays, Records
from quantkit.quantizer.calibrated.rounding import Nesting, Rounder, nesting_of
from quantkit.quantizer.encoders import encode, floats_of
from quantkit.quantizer.error_sample import RelativeError, sampled_rows
from quantkit.quantizer.quantization import Finished
from quantkit.quantizer.roles import Role
from quantkit.quantizer.selection import Choice
from quantkit.quantizer.source import Source
from quantkit.runtime.device import Floats
from quantkit.runtime.graph import Node
from quantkit.runtime.weights import Weight

_LOG = logging.getLogger("quantkit")
_BATCH_TOKENS = 4096
_DOUBT = _K("DOUBT", 4)
"""The samples for each column at which half of a correction is applied."""
_ERRORS = "errors of "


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

    def run(self, progress: Callable[[int, int], None]) -> dict[str, Finished]:
        """Gives the tensors that it has encoded, which stay in the records until they are written."""
        trial, (count, size) = self._trial, self._trial.chunks.shape
        _LOG.info("Compensating errors on %s chunk(s) of %s tokens.", f"{count:,}", f"{size:,}")
        with started_workers(trial.threads) as workers:
            first, streams = self._resumed() or (0, self._embedded(workers))
            for index in range(first, trial.layer_count + 1):
                progress(index, trial.layer_count + 1)
                work = _LayerWork(self, Layer(trial, index, workers), workers, **streams)
                record = work.finish()
                self._records.save(f"layer-{index}", record)
                self._note(index, record)
                del work, record  # before the next layer is loaded
                self._records.offer_snapshot(index + 1, streams)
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
                parts = workers.map(lambda band, own=ggml_type: encode(band.read(), own), bands)
                layer.replace(name, Weight(np.concatenate(parts), ggml_type))
        return {"exact": exact, "rounded": layer.embed(self._trial.chunks)}

    def _note(self, index: int, record: Arrays) -> None:
        for name in record.keys() & self._types.keys():
            errors, values, output_errors, outputs = record[_ERRORS + name].tolist()
            error = RelativeError(errors / (values or 1.0), output_errors / (outputs or 1.0))
            self._finished[name] = Finished(partial(self._stored, index, name), error)

    def _stored(self, index: int, name: str) -> Iterator[NDArray[np.uint8]]:
        if (record := self._records.load(f"layer-{index}", name)) is None:
            raise StorageError(f"{self._records.folder} was changed during the run. Run the command again.")
        yield record[name]


class _LayerWork:
    """Encodes one layer, and advances both sets of hidden states through it."""

    def __init__(
        self, whole: Compensation, layer: Layer, workers: Workers, exact: Floats, rounded: Floats
    ) -> None:
        self._trial, self._source, self._types = whole._trial, whole._source, whole._types
        self._layer, self._workers, self._exact, self._rounded = layer, workers, exact, rounded
        self._record: dict[str, NDArray[np.generic]] = {}

    def finish(self) -> Arrays:
        inputs = Inputs.of(self._layer, self._types)
        goals = {} if self._layer.is_head else self._run_exact(inputs)
        for shared in inputs.shared:
            self._encode_shared(shared, goals.get(shared.writer))
        if not self._layer.is_head:
            self._layer.advance(self._rounded)
        return self._record

    def _run_exact(self, inputs: Inputs) -> dict[Node | None, Floats]:
        """Encode the stacks, and give the exact hidden states that follow each writer."""
        layer, exact = self._layer, self._exact
        goals: dict[Node | None, Floats] = {s.writer: np.empty_like(exact) for s in inputs.shared if s.writer}
        goals[layer.output] = exact
        stacks = [Stack(node, layer, exact.shape[0] * exact.shape[1]) for node in inputs.stacks]
        watched: list[Watched] = [*filter(None, goals), *(key for stack in stacks for key in stack.watched)]
        for index, rows in enumerate(map(iter, layer.watch(exact, watched))):
            for goal in goals.values():
                goal[index] = next(rows)
            for stack in stacks:
                stack.add(*islice(rows, len(stack.watched)))
        for stack in stacks:
            self._encode_stack(stack)
        return goals

    def _encode_stack(self, stack: Stack) -> None:
        stack.finish(self._workers)
        for which, sharers in enumerate(stack.sharers):
            bands = {name: bands_of(self._source, name) for name in sharers if name in self._types}
            if not bands:
                continue
            jobs = partial(self._encode_member, stack, which, bands)
            members = self._workers.map(jobs, range(stack.count))
            for name in bands:
                self._keep(name, [part for member in members for part in member[name]])

    def _encode_member(
        self, stack: Stack, which: int, bands: dict[str, list[list[Band]]], index: int
    ) -> dict[str, list[_Encoded]]:
        own = {name: matrices[index] for name, matrices in bands.items()}
        return self._encode(own, stack.sums(index, which).regularised(), ALONE)

    def _encode_shared(self, shared: Shared, goal: Floats | None) -> None:
        sums, pull = self._measure(shared, goal)
        moments = sums.regularised(is_embedding=shared.names == [self._trial.embedding])
        bands = {name: bands_of(self._source, name)[0] for name in shared.names}
        for name, parts in self._encode(bands, moments, self._workers, pull).items():
            self._keep(name, parts)

    def _measure(self, shared: Shared, goal: Floats | None) -> tuple[Sums, Floats | None]:
        """Also gives a writer's pull: the correction of its weights, times the moments."""
        total, pull, writer = Total(self._workers), np.zeros((), np.float32), shared.writer
        seen = self._layer.watch(self._rounded, [shared.x, writer] if writer else [shared.x])
        step = -(-_BATCH_TOKENS // self._rounded.shape[1])
        for first in range(0, len(self._rounded), step):
            x, *outputs = map(np.concatenate, zip(*islice(seen, step), strict=True))
            if goal is None:
                total.add(x)
                continue
            wanted = goal[first : first + step].reshape(len(x), -1)
            factors = per_norm(wanted)
            total.add(x, factors)
            pull = pull + self._workers.product(((wanted - outputs[0]) * np.square(factors)).T, x)
        sums = total.sums()
        if not (writer and sums.size > 1e-30):
            return sums, None
        trust = sums.samples / (sums.samples + _DOUBT * shared.x.width)
        return sums, pull * np.float32(trust / (sums.size * writer.scale))

    def _encode(
        self, bands: dict[str, list[Band]], moments: Floats, workers: Workers, pull: Floats | None = None
    ) -> dict[str, list[_Encoded]]:
        nestings = dict.fromkeys(nesting_of(self._types[name]) for name in bands)
        rounders: dict[Nesting, Rounder] = {
            nesting: Rounder(moments, nesting, workers) for nesting in nestings
        }

        def encode_band(job: tuple[str, Band]) -> _Encoded:
            name, band = job
            ggml_type, values = self._types[name], band.read()
            rounder = rounders[nesting_of(ggml_type)]
            if pull is not None:
                values += rounder.solve(pull[band.rows.start : band.rows.stop])
            with band.pieces[0].blamed():
                data = rounder.encode(values * np.float32(_K("STRETCH", 1)), ggml_type)
            rows = sampled_rows(band.rows, self._source.header.tensors[name].size)
            misses = floats_of(data[rows].copy(), ggml_type) - values[rows]
            plain = [np.square(part, dtype=np.float64).sum() for part in (misses, values[rows])]
            return _Encoded(
                data, np.array(plain + [output_error(part, moments) for part in (misses, values[rows])])
            )

        done = iter(workers.map(encode_band, [(name, band) for name, own in bands.items() for band in own]))
        return {name: list(islice(done, len(own))) for name, own in bands.items()}

    def _keep(self, name: str, parts: list[_Encoded]) -> None:
        data = self._record[name] = np.concatenate([part.data for part in parts])
        self._record[_ERRORS + name] = np.sum([part.squares for part in parts], axis=0)
        self._layer.replace(name, Weight(data, self._types[name]))
