"""Predicts the KL divergence that each matrix would cause in each type. It is a product of two factors.

1. The relative error of the matrix's output in that type. A sample of rows is rounded for the moments of some
   tokens, and judged on others too.
2. The matrix's sensitivity, from a backward pass. A model that has none gets the usual ones for its roles.

Compensation guards the attention sink. Without it, moving a first token in the first blocks costs extra.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.weights import Weight
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.budget import Costs
from quantkit.quantizer.calibrated.hessian import Sums, output_error, per_norm
from quantkit.quantizer.calibrated.inputs import Input, gather, inputs_of
from quantkit.quantizer.calibrated.layers import Q8_0, Layer, Tokens, Trial
from quantkit.quantizer.calibrated.openings import openings_of
from quantkit.quantizer.calibrated.prior import usual_sensitivities
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.calibrated.sensitivity import LOOKUP, measured_sensitivities
from quantkit.quantizer.calibrated.type_errors import Sample, typical_members
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.estimation import SINK_BLOCKS
from quantkit.quantizer.gradients import lacking_rules
from quantkit.quantizer.roles import Role
from quantkit.quantizer.rounding import Nesting, Rounder, nesting_of
from quantkit.quantizer.source import Source
from quantkit.reference.types import GGMLType
from quantkit.runtime.devices.device import Floats

_LOG = logging.getLogger("quantkit")
MOMENT_TOKENS = 4608
GRADIENT_SEQUENCES, GRADIENT_TOKENS = 8, 256
_HELD_OUT = 3
"""One chunk in so many."""
_INPUT_BLOCKS = (32, 256)
_ACROSS_ROWS = 0.5
"""The share of Q's or K's cost left once their rows make up for each other too, which samples cannot show."""
_STATES = ("fitted", "held out")
_FIRST, _ERRORS, _SINK = "first tokens", "errors of ", "sink of "
_FIRST_TOKENS = 64
_PROBE_STEP, _PROBE_ERROR = 48, 0.07  # of Q8_0's codes, and the relative error that this makes
_PROBE_CODES = np.clip(np.rint(np.arange(256).astype(np.int8) / _PROBE_STEP) * _PROBE_STEP, -127, 127)
_SINK_COST = 2.0
"""For each unit of a first token's movement. Lost sinks add about 0.4 to granite's mean KL divergence, but
each garbles a whole text, so it counts for more."""


def _probe(weight: Weight) -> Weight:
    """A fixed, coarse rounding."""
    coarse: NDArray[np.uint8] = _PROBE_CODES.astype(np.int8).view(np.uint8).take(weight.data)
    coarse.view(Q8_0.layout)["d"] = weight.data.view(Q8_0.layout)["d"]
    return Weight(coarse, Q8_0)


def _input_noise(values: Floats, sums: Sums, size: int) -> float:
    """The output error from inputs in int8, with one scale for `size` of them, on the scale of the moments.

    llama.cpp's CPU kernels give inputs the blocks of the weights, so an outlier spoils 256 values or only 32.
    """
    if values.shape[1] % size:
        return 0.0
    blocks = sums.examples.reshape(-1, size)
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, 1e-30)
    misses = (np.rint(blocks / steps) * steps - blocks).reshape(sums.examples.shape)
    energy = np.square(blocks, dtype=np.float64).sum() / values.shape[1]
    return float(np.square(misses @ values.T, dtype=np.float64).sum() / (energy or 1.0))


def _output_errors(sample: Sample, sums: Sums) -> Costs:
    moments, noises = (
        sums.moments(),
        {size: _input_noise(sample.values, sums, size) for size in _INPUT_BLOCKS},
    )
    pairs = zip(sample.misses, sample.types, strict=True)
    errors = [max(output_error(misses, moments), 0) + noises.get(own.block_size, 0) for misses, own in pairs]
    return np.array([error / sample.energy for error in errors])


def _spaced(chunks: Tokens, most: int) -> Tokens:
    taken = min(len(chunks), most)
    return chunks[(2 * np.arange(taken) + 1) * len(chunks) // (2 * taken)]


class Survey:
    def __init__(
        self, trial: Trial, source: Source, options: Mapping[str, Sequence[GGMLType]], compensated: bool
    ) -> None:
        """`options` has the types to predict for, of matrices whose rows Q8_0 divides."""
        self._trial, self._source, self._options, self._compensated = trial, source, options, compensated
        self._state: dict[str, NDArray[Any]] = {}
        """Hidden states, and what has been measured."""
        size = min(trial.chunks.shape[1], MOMENT_TOKENS // _HELD_OUT)
        chunks = _spaced(trial.chunks, MOMENT_TOKENS // size)[:, :size]
        held_out = np.arange(len(chunks)) % _HELD_OUT == 1
        parts = chunks[~held_out], chunks[held_out] if held_out.any() else chunks
        self._tokens = dict(zip(_STATES, parts, strict=True))

    def run(self, records: Records, progress: Callable[[int, int], None]) -> Mapping[str, Costs]:
        """A cost for each option."""
        if (known := records.load("costs")) is not None:
            _LOG.info("Using the sensitivities that were measured before.")
            return known
        _LOG.info("Measuring how much each matrix matters.")
        steps = self._trial.layer_count + 1
        with started_workers(self._trial.threads) as self._workers:
            first, self._state = records.snapshot() or (0, {})
            if first:
                _LOG.info("Resuming after %d layer(s).", first)
            else:
                self._embed(Layer(self._trial, -1, self._workers))
            for index in range(first, steps):
                progress(index, 2 * steps)
                self._pass(Layer(self._trial, index, self._workers), index)
                records.offer_snapshot(index + 1, self._state)
            found = self._sensitivities(
                records, lambda done, of: progress(steps + done * steps // of, 2 * steps)
            )
        costs = {name: self._costs(name, found) for name in self._options}
        self._source.header.check_unchanged()
        records.save("costs", costs)
        records.drop_snapshot()
        return costs

    def _sensitivities(self, records: Records, progress: Callable[[int, int], None]) -> dict[str, float]:
        trial = self._trial
        if lacking := lacking_rules(trial):
            _LOG.info("There is no backward pass for %s, so sensitivities go by role and depth.", lacking[0])
            usual = usual_sensitivities(self._source.header)
            return {name if _ERRORS + name in self._state else LOOKUP + name: usual[name] for name in usual}
        tokens = _spaced(trial.chunks, GRADIENT_SEQUENCES)[:, :GRADIENT_TOKENS]
        found = measured_sensitivities(
            trial, self._source, self._options, tokens, self._workers, records.folder, progress
        )
        if self._compensated and not trial.engine.pooling:
            scoring = {name for name, place in trial.matrices.items() if place.role in (Role.QUERY, Role.KEY)}
            found |= {name: _ACROSS_ROWS * found[name] for name in scoring & found.keys()}
        return found

    def _costs(self, name: str, sensitivities: Mapping[str, float]) -> Costs:
        """A matrix that is looked up has no input, so its plain error counts."""
        if (errors := self._state.get(_ERRORS + name)) is None:
            errors = np.tile(Sample(self._source, name, 0, self._options[name], encode).errors(), (2, 1))
        sink = _SINK_COST * self._state.get(_SINK + name, 0.0) / _PROBE_ERROR
        costs: Costs = [sensitivities.get(name, 0.0) + sink, sensitivities.get(LOOKUP + name, 0.0)] @ errors
        return costs

    @cached_property
    def _first_tokens(self) -> Tokens:
        chunks = self._trial.chunks
        return np.concatenate([*openings_of(self._trial.file, chunks), chunks[:, 0]])[:_FIRST_TOKENS]

    def _embed(self, layer: Layer) -> None:
        self._state |= {key: layer.embed(tokens) for key, tokens in self._tokens.items()}
        if not self._compensated:
            self._state[_FIRST] = layer.after_first_tokens(self._first_tokens, self._first_tokens)

    def _pass(self, layer: Layer, index: int) -> None:
        self._measure_errors(layer)
        if _FIRST in self._state and index < SINK_BLOCKS and not layer.is_head:
            self._pass_first_tokens(layer)

    def _pass_first_tokens(self, layer: Layer) -> None:
        before, tokens = self._state[_FIRST], self._first_tokens
        clean = self._state[_FIRST] = layer.after_first_tokens(before, tokens)
        for name, weight in layer.weights.items():
            layer.replace(name, _probe(weight))
            changes = (layer.after_first_tokens(before, tokens) - clean) * per_norm(clean)
            layer.replace(name, weight)
            self._state[_SINK + name] = np.array(np.square(changes, dtype=np.float64).sum() / len(clean))

    def _inputs(self, layer: Layer, key: str) -> list[Input]:
        """Also advances those hidden states, unless this is the head."""
        inputs = inputs_of(layer, self._options, self._workers)
        gather(layer, self._state[key], inputs, advance=not layer.is_head, tokens=self._tokens[key])
        return inputs

    def _measure_errors(self, layer: Layer) -> None:
        """Notes [2, options] for each matrix: the relative errors of its output and of its weights.

        Few tokens flatter a rounding on those that it was fitted to, and wrong it about as much on others. So
        the geometric mean stands for the rounding that all tokens will give.
        """
        inputs = self._inputs(layer, _STATES[0])
        jobs = [(place, member) for place, one in enumerate(inputs) for member in typical_members(one.uses())]
        fitted = self._workers.map(lambda job: self._rounded(inputs[job[0]], job[1]), jobs)
        inputs.clear()  # before the next moments take as much room
        inputs += self._inputs(layer, _STATES[1])
        found: dict[str, list[Costs]] = {}
        for (place, member), samples in zip(jobs, fitted, strict=True):
            sums = inputs[place].sums(member)
            for name, (sample, errors) in samples.items():
                both = np.stack([np.sqrt(errors * _output_errors(sample, sums)), sample.errors()])
                found.setdefault(name, []).append(both)
        self._state |= {_ERRORS + name: np.mean(own, axis=0) for name, own in found.items()}

    def _rounded(self, shared: Input, member: int) -> dict[str, tuple[Sample, Costs]]:
        sums = shared.sums(member)
        hessian, rounders = sums.hessian(), dict[Nesting, Rounder]()

        def encoder(values: Floats, ggml_type: GGMLType) -> NDArray[np.uint8]:
            if not self._compensated:
                return encode(values, ggml_type, np.diagonal(hessian))
            if (nesting := nesting_of(ggml_type)) not in rounders:
                rounders[nesting] = Rounder(hessian, nesting)
            return rounders[nesting].encode(values, ggml_type)

        samples = {n: Sample(self._source, n, member, self._options[n], encoder) for n in shared.names}
        return {name: (sample, _output_errors(sample, sums)) for name, sample in samples.items()}
