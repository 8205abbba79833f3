"""Predicts the KL divergence that each matrix would cause in each type. It is a product of three factors.

1. The error of the matrix's output in that type, over that with a *probe*: a fixed, coarse rounding. Both
   come from the second moments, on a sample of rows.
2. How far the probe, in this matrix alone, moves the hidden states that leave its layer.
3. The KL divergence for each unit of such movement, measured once for each role and band of layers.

Each measurement of the third kind has hidden states of its own, so every layer is loaded only once.

Compensation guards the attention sink. Without it, moving a first token in the first blocks costs extra.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.graph.weights import Weight
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.hessian import Sums, output_error, per_norm
from quantkit.quantizer.calibrated.inputs import gather, inputs_of
from quantkit.quantizer.calibrated.layers import Q8_0, Layer, Tokens, Trial
from quantkit.quantizer.calibrated.matrices import bands_of
from quantkit.quantizer.calibrated.openings import openings_of
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.encoders import encode, floats_of
from quantkit.quantizer.estimation import SINK_BLOCKS
from quantkit.quantizer.rounding import Rounder, nesting_of
from quantkit.quantizer.source import Source
from quantkit.reference.types import GGMLType
from quantkit.runtime.devices.device import Floats

Costs = NDArray[np.float64]

_LOG = logging.getLogger("quantkit")
_BANDS = 3
_MOMENT_TOKENS = 6144
_PROBE_SEQUENCES, _PROBE_TOKENS = 4, 256
_MOVED_SEQUENCES = 2
_SAMPLE_ROWS = 48
_SAMPLE_MEMBERS = 2
_PROBE_STEP = 48  # of Q8_0's codes: an error of about 6 % of the energy, far above that of int8 activations
_PROBE_CODES = np.clip(np.rint(np.arange(256).astype(np.int8) / _PROBE_STEP) * _PROBE_STEP, -127, 127)
_INPUT_BLOCKS = (32, 256)
_PROBED, _RATIOS, _MOVED = "probed ", "ratios ", "moved "
_EMBEDDING, _FIRST, _SINK = "embedding", "first tokens", "sink "
_FIRST_TOKENS = 64
_SINK_COST = 2.0
"""For each unit of a first token's movement. Lost sinks add about 0.4 to granite's mean KL divergence, but
each garbles a whole text, so it counts for more."""


def _probe(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    coarse: NDArray[np.uint8] = _PROBE_CODES.astype(np.int8).view(np.uint8).take(data)
    coarse.view(Q8_0.layout)["d"] = data.view(Q8_0.layout)["d"]
    return coarse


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


@contextmanager
def _probing(layer: Layer, name: str) -> Iterator[None]:
    layer.replace(name, Weight(_probe(layer.weights[name].data), Q8_0))
    yield
    layer.replace(name, layer.weights[name])


def movement(probed: Floats, clean: Floats) -> float:
    """The summed squares of the hidden states' relative changes, after the first eighth of each sequence.

    Sinks for attention lie at the start. The last layer cancels their huge states, so what is left moves far
    more than all other tokens together, though no later token reads it.
    """
    probed, clean = (np.concatenate(rows[:, rows.shape[1] // 8 :]) for rows in (probed, clean))
    return float(np.square((probed - clean) * per_norm(clean), dtype=np.float64).sum())


def _spaced(count: int, most: int) -> list[int]:
    taken = min(count, max(most, 1))
    return [(2 * index + 1) * count // (2 * taken) for index in range(taken)]


def _typical(uses: NDArray[np.float64], count: int) -> list[int]:
    """Experts like those that most of the tokens meet."""
    ranking = np.argsort(uses, kind="stable")
    places = np.searchsorted(np.cumsum(uses[ranking]), (np.arange(count) + 0.5) / count * uses.sum())
    return sorted(set(ranking[places].tolist()))


def _log_probabilities(logits: Floats) -> Floats:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


class Survey:
    def __init__(
        self, trial: Trial, source: Source, options: Mapping[str, Sequence[GGMLType]], compensated: bool
    ) -> None:
        """`options` has the types to predict for, of matrices whose rows Q8_0 divides."""
        self._trial, self._source, self._options, self._compensated = trial, source, options, compensated
        self._state: dict[str, NDArray[Any]] = {}
        """Hidden states, and what has been measured."""
        chunks = trial.chunks
        self._moment_tokens = chunks[_spaced(len(chunks), _MOMENT_TOKENS // chunks.shape[1])]
        self._probe_tokens = chunks[_spaced(len(chunks), _PROBE_SEQUENCES), :_PROBE_TOKENS]

    def run(self, records: Records, progress: Callable[[int, int], None]) -> Mapping[str, Costs]:
        """A cost for each option. Matrices that play no part in the output are left out."""
        if (known := records.load("costs")) is not None:
            _LOG.info("Using the sensitivities that were measured before.")
            return known
        _LOG.info("Measuring how much each matrix matters.")
        last = self._trial.layer_count
        with started_workers(self._trial.threads) as self._workers:
            first, self._state = records.snapshot() or (0, {})
            if first:
                _LOG.info("Resuming after %d layer(s).", first)
            else:
                self._embed(Layer(self._trial, -1, self._workers))
            for index in range(first, last):
                progress(index, last + 1)
                self._pass(Layer(self._trial, index, self._workers), index)
                records.offer_snapshot(index + 1, self._state)
            progress(last, last + 1)
            costs = self._costs(self._divergences(Layer(self._trial, last, self._workers)))
        self._source.header.check_unchanged()
        records.save("costs", costs)
        records.drop_snapshot()
        return costs

    @cached_property
    def _first_tokens(self) -> Tokens:
        chunks = self._trial.chunks
        return np.concatenate([*openings_of(self._trial.file, chunks), chunks[:, 0]])[:_FIRST_TOKENS]

    def _embed(self, layer: Layer) -> None:
        self._state["hidden"] = layer.embed(self._moment_tokens)
        self._state["clean"] = layer.embed(tokens := self._probe_tokens)
        if not self._compensated:
            self._state[_FIRST] = layer.after_first_tokens(self._first_tokens, self._first_tokens)
        for name in layer.weights:
            with _probing(layer, name):
                self._state[_PROBED + _EMBEDDING] = layer.embed(tokens)
            # Without an output matrix, a model that gives logits has it rounded as the head.
            if "output.weight" in self._trial.file.tensors or self._trial.engine.pooling:
                self._note_ratios(name, _EMBEDDING, self._errors([name], 0, None)[name])

    def _pass(self, layer: Layer, index: int) -> None:
        self._measure_types(layer)
        if _FIRST in self._state and index < SINK_BLOCKS:
            self._pass_first_tokens(layer)
        state, before = self._state, self._state["clean"].copy()
        advance = partial(layer.advance, tokens=self._probe_tokens)
        advance(state["clean"])
        groups = {name: self._group(name, index) for name in layer.weights}
        for key in state.keys() - {_PROBED + group for group in groups.values()}:
            if key.startswith(_PROBED):
                advance(state[key])
        for name, group in groups.items():
            alone, clean = before[:_MOVED_SEQUENCES].copy(), state["clean"][:_MOVED_SEQUENCES]
            with _probing(layer, name):
                advance(state.setdefault(_PROBED + group, before.copy()))
                advance(alone)
            state[f"{_MOVED}{group} {name}"] = np.array(movement(alone, clean))

    def _pass_first_tokens(self, layer: Layer) -> None:
        before, tokens = self._state[_FIRST], self._first_tokens
        clean = self._state[_FIRST] = layer.after_first_tokens(before, tokens)
        for name in layer.weights:
            with _probing(layer, name):
                changes = (layer.after_first_tokens(before, tokens) - clean) * per_norm(clean)
            self._state[_SINK + name] = np.array(np.square(changes, dtype=np.float64).sum() / len(clean))

    def _group(self, name: str, layer: int) -> str:
        return f"{name.removeprefix(f'blk.{layer}.')}@{layer * _BANDS // self._trial.layer_count}"

    def _measure_types(self, layer: Layer) -> None:
        """Also advances the hidden states, unless this is the head."""
        inputs = inputs_of(layer, self._options, self._workers)
        gather(layer, self._state["hidden"], inputs, advance=not layer.is_head, tokens=self._moment_tokens)
        jobs = [(one, member) for one in inputs for member in _typical(one.uses(), _SAMPLE_MEMBERS)]
        found = self._workers.map(lambda job: self._errors(job[0].names, job[1], job[0].sums(job[1])), jobs)
        for name in layer.weights:
            self._note_ratios(
                name, name, np.sum([errors[name] for errors in found if name in errors], axis=0)
            )

    def _note_ratios(self, name: str, use: str, errors: Costs) -> None:
        ratios = errors[:, 1:] / np.maximum(errors[:, :1], 1e-300)
        self._state[_RATIOS + use] = ratios[0]
        if name == self._trial.embedding:
            self._state[_RATIOS + _EMBEDDING] = ratios[1]

    def _errors(self, names: list[str], member: int, sums: Sums | None) -> dict[str, Costs]:
        """[2, 1 + options]: the errors of the output and of the weights, with the probe and each type."""
        hessian = sums.hessian() if sums else None
        rounders: dict[object, Rounder] = {}

        def rounded(values: Floats, ggml_type: GGMLType) -> NDArray[np.uint8]:
            if hessian is None or not ggml_type.is_quantized:
                return encode(values, ggml_type)
            if not self._compensated:
                return encode(values, ggml_type, np.diagonal(hessian))
            if (nesting := nesting_of(ggml_type)) not in rounders:
                rounders[nesting] = Rounder(hessian, nesting)
            return rounders[nesting].encode(values, ggml_type)

        found = {}
        for name in filter(self._options.__contains__, names):
            tensor = self._source.header.tensors[name]
            bands = bands_of(self._source, name)[member]
            values = np.concatenate([band.read(tensor.shape[-2] // _SAMPLE_ROWS | 1) for band in bands])
            tried = [floats_of(_probe(encode(values, Q8_0)), Q8_0)]
            for own in self._options[name]:
                tried.append(values if own == tensor.ggml_type else floats_of(rounded(values, own), own))
            plain = [np.square(one - values, dtype=np.float64).sum() for one in tried]
            found[name] = np.array([plain, plain])
            if sums and hessian is not None:
                noises = {size: _input_noise(values, sums, size) for size in _INPUT_BLOCKS}
                found[name][0] = [output_error(one - values, hessian) for one in tried]
                found[name][0, 1:] += [noises.get(own.block_size, 0.0) for own in self._options[name]]
        return found

    def _divergences(self, head: Layer) -> dict[str, float]:
        """Of each probe, over the second half of each sequence."""
        self._measure_types(head)
        halves = {key: rows[:, rows.shape[1] // 2 :] for key, rows in self._state.items() if rows.ndim == 3}
        probed = {key.removeprefix(_PROBED): rows for key, rows in halves.items() if key.startswith(_PROBED)}
        totals = dict.fromkeys([*probed, *head.weights], 0.0)
        for index, clean in enumerate(halves["clean"]):
            rows = head.watch([clean, *(rows[index] for rows in probed.values())], [head.output])
            if self._trial.engine.pooling:  # with no logits, what counts is how far the final states move
                (final,) = next(rows)
                for key, (moved,) in zip(probed, rows, strict=True):
                    totals[key] += float(np.square((moved - final) * per_norm(final)).sum(axis=1).mean())
                continue
            base = _log_probabilities(next(rows)[0])
            for key, (logits,) in zip(probed, rows, strict=True):
                totals[key] += _divergence(base, logits)
            for name in head.weights:
                with _probing(head, name):
                    totals[name] += _divergence(base, next(head.watch([clean], [head.output]))[0])
        return {key: total / len(halves["clean"]) for key, total in totals.items()}

    def _costs(self, divergences: dict[str, float]) -> dict[str, Costs]:
        state, costs = self._state, {}
        for group, divergence in divergences.items():
            prefix = f"{_MOVED}{group} "
            moves = {key.removeprefix(prefix): float(state[key]) for key in state if key.startswith(prefix)}
            for name, moved in moves.items():
                share = divergence * moved / (sum(moves.values()) or 1.0)
                costs[name] = (share + _SINK_COST * state.get(_SINK + name, 0.0)) * state[_RATIOS + name]
            if not moves:  # the embedding or the head, which may be one matrix
                name = self._trial.embedding if group == _EMBEDDING else group
                costs[name] = costs.get(name, 0) + divergence * state[_RATIOS + group]
        return costs


def _divergence(base: Floats, logits: Floats) -> float:
    return max(float(np.einsum("tv,tv->t", np.exp(base), base - _log_probabilities(logits)).mean()), 0.0)
