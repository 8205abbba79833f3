"""Predicts what each matrix costs in each type from importance alone, without running the model.

A cost is the relative error of the matrix's output, times the usual sensitivity of its role and depth.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from quantkit.format import GGUFFile
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.budget import Costs
from quantkit.quantizer.calibrated.type_errors import Sample, typical_members
from quantkit.quantizer.encoders import encode
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.roles import Place, Role, block_of, places
from quantkit.quantizer.source import Source, stacked_shape
from quantkit.reference.types import GGMLType

_SENSITIVITY = {
    Role.EMBEDDING: 1.5,
    Role.HEAD: 8.0,
    Role.QUERY: 0.7,
    Role.KEY: 0.9,
    Role.VALUE: 1.0,
    Role.ATTENTION_OUTPUT: 0.9,
    Role.GATE: 0.9,
    Role.UP: 1.2,
    Role.DOWN: 1.2,
    Role.OTHER: 1.2,
}
"""The KL divergence for each unit of relative error in all matrices of a role, were they all at mid depth.

These and the curves in `_for_depth` are rounded from the Fisher information of granite-3.1-1b-a400m and
SmolLM2-135M."""
_FUSED_INTO = {Role.QUERY: Role.VALUE, Role.KEY: Role.VALUE, Role.GATE: Role.UP, Role.UP: Role.GATE}
_CLIP = 0.99
"""The quantile of importance. A sink's few huge inputs make an output no more tolerant for other tokens."""


def reached_by(importance: Importance, matrices: Mapping[str, Place]) -> set[str]:
    """Importance files seldom have the head, and never the embedding."""
    ends = (Role.EMBEDDING, Role.HEAD)
    return {name for name, place in matrices.items() if name in importance or place.role in ends}


def _for_depth(role: Role, block: int, blocks: int) -> float:
    if role in (Role.QUERY, Role.KEY):
        return 1.0
    depth, ends = (2 * block + 1) / blocks - 1, 2 if block in (0, 1, blocks - 1) else 1
    return ends * (0.5**depth if role in (Role.VALUE, Role.ATTENTION_OUTPUT) else 1 + 1.7 * depth**2)


def usual_sensitivities(header: GGUFFile) -> dict[str, float]:
    """A matrix also bears the roles that are fused into it."""
    found = places(header, True)
    present = {(block_of(name), place.role) for name, place in found.items()}
    blocks, usual = max(map(block_of, found), default=0) + 1, {}
    for name, place in found.items():
        block = block_of(name)
        fused = [
            one for one, into in _FUSED_INTO.items() if into is place.role and (block, one) not in present
        ]
        usual[name] = sum(
            _SENSITIVITY[role] * (_for_depth(role, block, blocks) / blocks if block >= 0 else 1)
            for role in (place.role, *fused)
        )
    return usual


def guessed_costs(header: GGUFFile, options: Mapping[str, Sequence[GGMLType]]) -> dict[str, Costs]:
    """From the headers alone: each bit quarters the error."""
    usual = usual_sensitivities(header)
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
    names, usual, costs = list(options), usual_sensitivities(source.header), dict[str, Costs]()
    with started_workers(threads) as workers:
        for first in range(0, len(names), threads):
            progress(first, len(names))
            batch = names[first : first + threads]
            found = workers.map(lambda name: _relative_errors(source, importance, name, options[name]), batch)
            costs |= {name: usual[name] * errors for name, errors in zip(batch, found, strict=True)}
    return costs


def _relative_errors(source: Source, importance: Importance, name: str, types: Sequence[GGMLType]) -> Costs:
    if (weights := importance.weights(name, stacked_shape(source.header, name))) is None:
        return Sample(source, name, 0, types, encode).errors()
    errors, energy = np.zeros(len(types)), 0.0
    for member in typical_members(np.resize(importance.entries[name].counts, len(weights)) + 1):
        sample = Sample(source, name, member, types, partial(encode, importance=weights[member]))
        columns = weights[member].astype(np.float64)
        errors += [np.square(misses).sum(axis=0) @ columns for misses in sample.misses]
        energy += np.square(sample.values).sum(axis=0) @ np.minimum(columns, np.quantile(columns, _CLIP))
    return errors / (energy or 1.0)
