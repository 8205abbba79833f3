"""What a place that runs nodes must offer. It owns their weights and KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.graph import Attention, CacheShape
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weight as Weight
from quantkit.graph.weights import Weights
from quantkit.reference.kv_cache import CacheFormat, cache_formats
from quantkit.runtime.cache.step import CPU_ROWS, Step
from quantkit.runtime.cache.step import Store as Store

Floats: TypeAlias = NDArray[np.float32]
Bytes: TypeAlias = NDArray[np.uint8]
Taps: TypeAlias = Mapping[str | tuple[str, int], Callable[[Floats], None]]
"""By weight name, or by (weight name, expert), functions that are shown that matmul's input: for an expert,
the rows routed to it, if there are any. They must copy what they keep."""


@dataclass(frozen=True)
class Capacity:
    """What a device sets memory aside for. It is the same for all devices of a plan."""

    page_count: int
    rows: int = CPU_ROWS
    """The most rows in a step."""
    key_type: str = "f16"
    """f16, q8_0 or q4_0. A latent cache has keys only."""
    value_type: str = "f16"
    state_slots: int = 1
    """Each holds one copy of every recurrent node's state: a sequence's own, or a snapshot."""
    window_page_count: int = 0
    """The pages of the layers that have a window. With 0 they use `page_count` and `Step.pages`."""

    def is_windowed(self, cache: CacheShape) -> bool:
        """Whether `Step.window_pages` addresses it."""
        return bool(cache.window and self.window_page_count)

    def pages_of(self, cache: CacheShape) -> int:
        return self.window_page_count if self.is_windowed(cache) else self.page_count

    def formats(self, node: Attention) -> tuple[CacheFormat, CacheFormat]:
        """Of its keys, and of its values."""
        is_latent = not node.reads.value_size
        return cache_formats(self.key_type, self.value_type, node.key_size, node.value_size, is_latent)


class Program(Protocol):
    """A device's part of a plan. Its segments share one copy of the step and one set of work buffers.

    A step is `begin`, then for each segment in order `run` and, if it has outputs, `fetch`. Other devices may
    be called in between, and an interrupt may end a step anywhere. A node travels as float32 rows.
    """

    def begin(self, step: Step) -> None: ...

    def run(self, index: int, inputs: Sequence[Floats]) -> None:
        """Start a segment. It may still be running when this returns, but has read `inputs`."""

    def fetch(self, index: int) -> list[Floats]:
        """Wait for the segment that was started last, and give its outputs in arrays that the caller owns."""


@dataclass(frozen=True)
class Footprint:
    """The bytes that a device takes for its segments, which `footprint(weights, segments, room)` gives in the
    modules cpu_memory and gpu_memory. They read only the headers, and import no compiler or driver."""

    weight_bytes: int
    kv_cache_bytes: int
    work_bytes: int
    """All the rest, at its peak."""
    mapped_bytes: int = 0
    """The part of `weight_bytes` that stays in the file's memory map, even when memory is ample."""
    state_bytes: int = 0
    """Of all the slots of recurrent state."""
    pinned_bytes: int = 0
    """The RAM that a GPU takes besides, for weights on their way to it."""

    @property
    def total(self) -> int:
        return self.weight_bytes + self.kv_cache_bytes + self.state_bytes + self.work_bytes


class Device(ABC):
    def __init__(self, weights: Weights, capacity: Capacity) -> None:
        self.weights, self.capacity = weights, capacity
        self.revision = 0
        """Rises when a weight is replaced, which outdates the programs loaded before."""

    @abstractmethod
    def load(self, segments: Sequence[Segment], taps: Taps) -> Program:
        """Load the weights that the nodes name, unless they are loaded, and record how to run them."""

    @abstractmethod
    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        """In the KV cache of each of its layers that has such pages, between steps."""

    @abstractmethod
    def item_bytes(self, kind: Store) -> int:
        """Of one page or slot, in all the layers that it has loaded."""

    @abstractmethod
    def read(self, kind: Store, numbers: Sequence[int]) -> Bytes:
        """[numbers, `item_bytes`], between steps. Each class of device has its own layout."""

    @abstractmethod
    def write(self, kind: Store, numbers: Sequence[int], data: Bytes) -> None:
        """What `read` gave, on a device of this class with the same layers and cache types."""

    @staticmethod
    def _parts(data: Bytes, sizes: Sequence[int]) -> list[Bytes]:
        if data.shape[1] != sum(sizes):
            raise ValueError(f"A page or slot has {sum(sizes)} bytes on this device, not {data.shape[1]}.")
        return [data[:, start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

    def weight(self, name: str) -> Weight:
        return self.weights.read(name)

    def replace_weight(self, name: str, weight: Weight) -> None:
        """Use other values, of any type, from the next step on. The file does not change.

        A device must then drop what it loaded of every weight whose `derived.source_of` is `name`.
        """
        self.weights.replace(name, weight)
        self.revision += 1
