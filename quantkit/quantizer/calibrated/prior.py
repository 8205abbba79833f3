"""Predicts what each matrix costs in each type from importance alone, without running the model.

A cost is the relative error of the matrix's output, times the usual sensitivity of its role and depth.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from quantkit.format import GGUFFile
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.budget import Costs
from quantkit.quantizer.calibrated.type_errors import misses_in, sample_of, typical_members
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.roles import Place, Role, block_of, places
from quantkit.quantizer.source import Source, stacked_shape
from quantkit.reference.types import GGMLType

_SENSITIVITY = {
    Role.EMBEDDING: 0.3,
    Role.HEAD: 2.0,
    Role.QUERY: 0.3,
    Role.KEY: 0.3,
    Role.VALUE: 1.0,
    Role.ATTENTION_OUTPUT: 1.0,
    Role.UP: 1.0,
    Role.GATE: 1.0,
    Role.DOWN: 1.5,
    Role.OTHER: 1.0,
}
"""The KL divergence for each unit of relative error in all matrices of a role."""


def reached_by(importance: Importance, matrices: Mapping[str, Place]) -> set[str]:
    """Importance files seldom have the head, and never the embedding."""
    ends = (Role.EMBEDDING, Role.HEAD)
    return {name for name, place in matrices.items() if name in importance or place.role in ends}


def sensitivities(header: GGUFFile) -> dict[str, float]:
    found = places(header, True)
    blocks = max(map(block_of, found), default=0) + 1
    return {n: _SENSITIVITY[p.role] / (blocks if block_of(n) >= 0 else 1) for n, p in found.items()}


def guessed_costs(header: GGUFFile, options: Mapping[str, Sequence[GGMLType]]) -> dict[str, Costs]:
    """From the headers alone: each bit quarters the error."""
    usual = sensitivities(header)
    return {
        name: usual[name] * 0.25 ** np.array([8 * one.block_bytes / one.block_size for one in own])
        for name, own in options.items()
    }


def estimated_costs(
    source: Source,
    importance: Importance,
    options: Mapping[str, Sequence[GGMLType]],
    threads: int,
    progress: Callable[[int, int], None],
) -> dict[str, Costs]:
    names, usual, costs = list(options), sensitivities(source.header), {}
    with started_workers(threads) as workers:
        for first in range(0, len(names), threads):
            progress(first, len(names))
            batch = names[first : first + threads]
            found = workers.map(lambda name: _relative_errors(source, importance, name, options[name]), batch)
            costs |= {name: usual[name] * errors for name, errors in zip(batch, found, strict=True)}
    return costs


def _relative_errors(source: Source, importance: Importance, name: str, types: Sequence[GGMLType]) -> Costs:
    shape, stored = stacked_shape(source.header, name), source.header.tensors[name].ggml_type
    weights = importance.weights(name, shape)
    uses = np.ones(1) if weights is None else np.resize(importance.entries[name].counts, len(weights))
    errors, energy = np.zeros(len(types)), 0.0
    for member in typical_members(uses):
        values, own = sample_of(source, name, member), None if weights is None else weights[member]
        misses = misses_in(values, stored, types, partial(encode, importance=own))
        columns = np.ones(shape[-1]) if own is None else own.astype(np.float64)
        errors += [np.square(one).sum(axis=0) @ columns for one in misses]
        energy += np.square(values).sum(axis=0) @ np.minimum(columns, np.quantile(columns, 0.99))
    return errors / (energy or 1.0)
