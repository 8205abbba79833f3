"""The CPU's weights, KV cache and recurrent states."""

from collections.abc import Collection, Sequence

import numpy as np

from quantkit.graph import CacheShape, Node
from quantkit.graph.derived import source_of
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weight, Weights
from quantkit.kernels.cpu.compiler.memory import aligned_zeros, float_rows
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.runtime.devices.cpu.memory import stack_bytes, stored_form
from quantkit.runtime.devices.cpu.program import CpuProgram
from quantkit.runtime.devices.cpu.states import slot_values
from quantkit.runtime.devices.cpu.workspace import cache_arrays
from quantkit.runtime.devices.device import Bytes, Capacity, Floats, Program, Taps
from quantkit.runtime.devices.host import HostDevice


class CpuDevice(HostDevice):
    def __init__(
        self,
        weights: Weights,
        capacity: Capacity,
        threads: int,
        mapped: Collection[str] = (),
        batch_threads: int | None = None,
        recoded: Collection[str] = (),
    ) -> None:
        """Matrices are reordered into tiles, but for those in `mapped`, which are read from the file.

        Those in `recoded` take more memory than `footprint` counts: see `placement/recoding.py`.
        """
        super().__init__(weights, capacity)
        self.threads, self.batch_threads = threads, batch_threads or threads
        self._mapped, self._recoded = frozenset(mapped), frozenset(recoded)
        self._matrices: dict[str, Matrix] = {}
        self._caches: dict[CacheShape, list[Bytes]] = {}

    def load(self, segments: Sequence[Segment], taps: Taps) -> Program:
        nodes = [node for segment in segments for node in segment.nodes]
        for node in nodes:
            if node.cache:  # first, so that a context too large fails at once
                self.cache(node.cache)
        stacks = {name: count for node in nodes for name, count in node.matrices.items()}
        self._load({name: count for name, count in stacks.items() if name not in self._matrices})
        return CpuProgram(self, segments, taps)

    def _load(self, stacks: dict[str, int]) -> None:
        forms = {name: stored_form(self.weights.form(name), name in self._recoded) for name in stacks}
        sizes = [0 if name in self._mapped else stack_bytes(forms[name], n) for name, n in stacks.items()]
        threads = max(self.threads, self.batch_threads)
        # One allocation, in the order of use: it gets huge pages, and prefetching runs into the next matrix.
        slabs = np.split(aligned_zeros((sum(sizes),), np.uint8), np.cumsum(sizes, dtype=np.int64))
        for (name, count), slab in zip(stacks.items(), slabs[:-1], strict=True):
            weight = self.weight(name)
            matrix = Matrix.of(weight.data, weight.ggml_type, count)
            if slab.size:
                recode = forms[name].ggml_type != weight.ggml_type
                matrix = matrix.repacked(threads, slab, weight.release, recode=recode)
            self._matrices[name] = matrix

    def _cache_arrays(self) -> list[tuple[CacheShape, Bytes]]:
        return [(shape, array) for shape, arrays in self._caches.items() for array in arrays]

    def replace_weight(self, name: str, weight: Weight) -> None:
        super().replace_weight(name, weight)
        self._matrices = {kept: matrix for kept, matrix in self._matrices.items() if source_of(kept) != name}

    def matrix(self, name: str) -> Matrix:
        """An embedding that no matmul uses stays in the file: only its tokens' rows are ever read."""
        if name in self._matrices:
            return self._matrices[name]
        weight = self.weight(name)
        return Matrix.of(weight.data, weight.ggml_type)

    def vector(self, name: str) -> Floats:
        weight = self.weight(name)
        values = weight.decoded().ravel()
        padded = float_rows(1, len(values))
        padded[0, : len(values)] = values
        if weight.release:
            weight.release(weight.data.size)
        return padded

    def states(self, node: Node) -> Floats:
        """A row for each slot."""
        assert node.state
        if node.state not in self._states:
            shape = self.capacity.state_slots, slot_values(node)
            self._states[node.state] = aligned_zeros(shape, np.float32)
        return self._states[node.state]

    def cache(self, shape: CacheShape) -> tuple[Bytes, Bytes]:
        """Keys and values, which are the same array for latent attention."""
        if shape not in self._caches:
            self._caches[shape] = [aligned_zeros(s, np.uint8) for s in cache_arrays(shape, self.capacity)]
        return self._caches[shape][0], self._caches[shape][-1]
