"""Deals a model's layers to several hosts, each of which then places its own as one machine would."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from quantkit.errors import ArgumentError
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import pages_for
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.caches import caches_of, page_bytes, state_bytes
from quantkit.runtime.placement.hardware import Memory

_VRAM_FOR_LAYERS = 0.9  # the rest is for work


@dataclass(frozen=True)
class Host:
    """The memory that one rank may use."""

    ram: Memory
    gpus: Sequence[Memory]

    @property
    def capacities(self) -> tuple[int, int]:
        return self.ram.capacity, sum(gpu.capacity - gpu.overhead for gpu in self.gpus)

    def part(self, index: int, count: int) -> "Host":
        """For one of the ranks that share a machine."""
        gpus = self.gpus[index::count]
        if 0 < len(self.gpus) < count:
            own = index % len(self.gpus)
            gpus = [_divided(self.gpus[own], len(range(own, count, len(self.gpus))))]
        return Host(_divided(self.ram, count), gpus)


def _divided(memory: Memory, count: int) -> Memory:
    return replace(memory, capacity=memory.capacity // count)


def deal_layers(engine: Engine, settings: Settings, capacities: Sequence[Sequence[int]]) -> list[range]:
    """Runs of layers that leave hosts of these (RAM, VRAM) equally full: their GPUs, if those suffice."""
    sizes, shares, tied = _layer_bytes(engine), settings.rank_shares, engine.recording.tied_layers
    if len(capacities) > (count := len(sizes) - len(tied)):
        what = "runs of layers that share no KV cache" if tied else "layers"
        raise ArgumentError(
            f"{engine.file.path} has {count} {what}, too few for {len(capacities)} ranks. Use fewer."
        )
    if shares and len(shares) != len(capacities):
        raise ArgumentError(
            f"--rank-split has {len(shares)} shares, for {len(capacities)} ranks. Give one each."
        )
    vram = [each for _, each in capacities]
    fits_gpus = min(vram) > 0 and sum(sizes) <= _VRAM_FOR_LAYERS * sum(vram)
    return _balanced(
        sizes, shares or (vram if fits_gpus else [max(sum(each), 1) for each in capacities]), tied
    )


def _layer_bytes(engine: Engine) -> list[int]:
    """Weights, KV cache and state. The first has the embedding, and the last the head."""
    sizes, weights = [0] * engine.architecture.layer_count, Weights(engine.file)
    capacity, caches = engine.caches.capacity(pages_for(engine.context)), caches_of(engine.recording.nodes)
    for node, stage in engine.recording.stages.items():
        size = sum(weights.form(name).nbytes for name in node.weights)
        size += engine.state_slots * state_bytes(node)
        if (cache := node.cache) and caches[cache] is node:
            size += capacity.pages_of(cache) * page_bytes(cache, capacity)
        sizes[min(stage, len(sizes) - 1)] += size
    return sizes


def _balanced(sizes: Sequence[int], shares: Sequence[float], tied: Collection[int] = ()) -> list[range]:
    """Each gets a layer at least, and the largest load for a share is as small as it can be.

    No run starts with a layer that is `tied` to the one before.
    """
    totals = [0, *accumulate(sizes)]
    best = {0: (0.0, [0])}  # for each number of layers that the hosts so far may hold: the load, and the cuts
    for share in shares:
        best = {
            stop: min(
                (max(load, (totals[stop] - totals[start]) / share), [*cuts, stop])
                for start, (load, cuts) in best.items()
                if start < stop
            )
            for stop in range(min(best) + 1, len(totals))
            if stop not in tied
        }
    return [range(*ends) for ends in pairwise(best[len(sizes)][1])]
