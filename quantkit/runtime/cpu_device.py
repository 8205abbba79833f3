"""The CPU's weights and KV cache."""

import logging

import numpy as np
from numpy.typing import NDArray

from quantkit.format import GGUFFile
from quantkit.kernels.cpu.attention import Heads
from quantkit.kernels.cpu.machine import available_memory
from quantkit.kernels.cpu.matrix import Matrix, tiled_bytes
from quantkit.kernels.cpu.memory import aligned_zeros, float_rows
from quantkit.runtime.cpu_segment import CpuSegment
from quantkit.runtime.device import Device, Floats, Segment, Taps, Weight
from quantkit.runtime.graph import Attention, Node, matrices_of
from quantkit.runtime.step import PAGE

_LOG = logging.getLogger("quantkit")
_SPARE_BYTES = 512 << 20


class CpuDevice(Device):
    def __init__(self, file: GGUFFile, page_count: int, threads: int) -> None:
        super().__init__(file, page_count)
        self.threads = threads
        self._matrices: dict[str, Matrix] = {}
        self._caches: dict[int, tuple[NDArray[np.uint16], NDArray[np.uint16]]] = {}

    def compile(self, nodes: list[Node], taps: Taps) -> Segment:
        caches = [self.cache(node) for node in nodes if isinstance(node, Attention)]
        fresh = {name: self.weight(name) for name in matrices_of(nodes) if name not in self._matrices}
        self._load(fresh, sum(half.nbytes for cache in caches for half in cache))
        return CpuSegment(self, nodes, taps)

    def _load(self, weights: dict[str, Weight], cache_bytes: int) -> None:
        """Reorder the matrices into tiles if memory can hold them; else multiply straight from the file."""
        sizes = [tiled_bytes(weight.ggml_type, *weight.shape) for weight in weights.values()]
        if not sizes:
            return
        if (needed := sum(sizes) + cache_bytes + _SPARE_BYTES) > (available := available_memory()):
            _LOG.warning(
                "The model and its context need %.1f GB of memory and %.1f GB is free, so weights are read "
                "from the file as they are used, which is slower. A smaller type or context would avoid it.",
                needed / 1e9,
                available / 1e9,
            )
            self._matrices |= {name: Matrix.of(w.data, w.ggml_type) for name, w in weights.items()}
            return
        # One allocation, in the order of use: it gets huge pages, and prefetching runs into the next matrix.
        slabs = np.split(aligned_zeros((sum(sizes),), np.uint8), np.cumsum(sizes[:-1], dtype=np.int64))
        for (name, weight), slab in zip(weights.items(), slabs, strict=True):
            self._matrices[name] = Matrix.of(weight.data, weight.ggml_type).repacked(
                self.threads, slab, weight.release
            )

    def replace_weight(self, name: str, weight: Weight) -> None:
        super().replace_weight(name, weight)
        self._matrices.pop(name, None)

    def matrix(self, name: str) -> Matrix:
        """An embedding that no matmul uses stays in the file: only its tokens' rows are ever read."""
        if name in self._matrices:
            return self._matrices[name]
        weight = self.weight(name)
        return Matrix.of(weight.data, weight.ggml_type)

    def vector(self, name: str) -> Floats:
        weight = self.weight(name)
        padded = float_rows(1, weight.shape[1])
        padded[:, : weight.shape[1]] = weight.decoded()
        if weight.release:
            weight.release(weight.data.size)
        return padded

    def cache(self, node: Attention) -> tuple[NDArray[np.uint16], NDArray[np.uint16]]:
        if node.layer not in self._caches:
            heads, rows = (
                Heads(node.group, node.key_size, node.value_size, PAGE),
                self.page_count * node.kv_heads,
            )
            keys, values = (
                aligned_zeros((rows, PAGE * size), np.uint16) for size in (heads.key_size, heads.value_stride)
            )
            self._caches[node.layer] = keys, values
        return self._caches[node.layer]
