"""A GPU's weights and KV cache, for either GPU backend."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from quantkit.format import GGUFFile
from quantkit.kernels.cuda.arrays import GpuBackend, on_gpu_type
from quantkit.kernels.cuda.attention import Heads
from quantkit.kernels.cuda.gpu import Workspace
from quantkit.kernels.cuda.launch import Buffer, blocks_for
from quantkit.kernels.cuda.matrix import GPU_TYPES, TILE_ROWS, Matrix, Shape
from quantkit.kernels.cuda.upload import place
from quantkit.reference.types import TYPES_BY_NAME
from quantkit.runtime import graph
from quantkit.runtime.device import Device, Segment, Taps, Weight
from quantkit.runtime.gpu_lowering import Stack
from quantkit.runtime.gpu_segment import GpuSegment
from quantkit.runtime.graph import Node
from quantkit.runtime.step import MAX_ROWS, PAGE

_FIXED_WORK_BYTES = 64 << 20  # kernels, the staging of uploads, and split sums
_PAGE_BYTES = 2 << 20
_LIVE_ROW_SETS = 6  # about as many of the widest activations are alive at once


def _room(sizes: Iterable[int]) -> int:
    """The driver gives large allocations whole pages."""
    return sum(
        size if size < _PAGE_BYTES // 2 else blocks_for(size, _PAGE_BYTES) * _PAGE_BYTES for size in sizes
    )


class GpuDevice(Device):
    def __init__(self, file: GGUFFile, page_count: int, backend: GpuBackend) -> None:
        super().__init__(file, page_count)
        self.gpu, self.kernels = backend.gpu, backend.kernels
        self.matrices: dict[Stack, Matrix] = {}
        self.vectors: dict[str, Buffer] = {}
        self.caches: dict[int, tuple[Buffer, Buffer]] = {}

    def compile(self, nodes: list[Node], taps: Taps) -> Segment:
        stacks = self._stacks(nodes)
        shapes = {stack: self._shape(stack) for stack in stacks.values() if stack not in self.matrices}
        vectors = {
            n.weight: n.width for n in nodes if isinstance(n, graph.Vector) and n.weight not in self.vectors
        }
        caches = {
            node.layer: self.heads(node).cache_bytes(self.page_count)
            for node in nodes
            if isinstance(node, graph.Attention) and node.layer not in self.caches
        }
        weight_sizes = [
            *(s.bytes(self.kernels.TILED) for s in shapes.values()),
            *(4 * w for w in vectors.values()),
        ]
        with self.gpu:
            self._check_room(nodes, _room(weight_sizes), _room(chain(*caches.values())))
            # Each has its own allocation: the driver packs small ones, and sanitizers can see their ends.
            staging = Workspace(self.gpu)
            self.matrices |= {stack: self._load(stack, shape, staging) for stack, shape in shapes.items()}
            self.vectors |= {name: self.gpu.upload(self.weight(name).decoded()) for name in vectors}
            for layer, (keys, values) in caches.items():
                self.caches[layer] = (
                    self.gpu.allocate(keys, "the KV cache"),
                    self.gpu.allocate(values, "the KV cache"),
                )
            del staging
            return GpuSegment(self, nodes, stacks, taps)

    def replace_weight(self, name: str, weight: Weight) -> None:
        super().replace_weight(name, weight)
        self.vectors.pop(name, None)
        self.matrices = {stack: matrix for stack, matrix in self.matrices.items() if name not in stack}

    def heads(self, node: graph.Attention) -> Heads:
        return Heads(node.kv_heads, node.group, node.key_size, node.value_size, PAGE)

    def _stacks(self, nodes: list[Node]) -> dict[Node, Stack]:
        """Matrices of one type with one input, such as Q, K and V, are stacked to share a launch."""
        siblings: defaultdict[object, list[graph.Matmul | graph.Embedding]] = defaultdict(list)
        for node in nodes:
            if isinstance(node, graph.Matmul) and node.addend is None and node.width % TILE_ROWS == 0:
                siblings[node.x, self.weight(node.weight).ggml_type].append(node)
            elif isinstance(node, graph.Matmul | graph.Embedding):
                siblings[node].append(node)
        return {node: tuple(n.weight for n in family) for family in siblings.values() for node in family}

    def _shape(self, stack: Stack) -> Shape:
        first = self.weight(stack[0])
        ggml_type = first.ggml_type if first.ggml_type in GPU_TYPES else TYPES_BY_NAME["F32"]
        return Shape(ggml_type, sum(self.weight(name).shape[0] for name in stack), first.shape[1])

    def _load(self, stack: Stack, shape: Shape, staging: Workspace) -> Matrix:
        tiled, done = self.kernels.TILED, 0
        matrix = Matrix(shape, self.gpu.allocate(shape.bytes(tiled), "the weights"))
        for name in stack:
            weight, part = self.weight(name), self._shape((name,))
            data, _ = on_gpu_type(weight.data, weight.ggml_type)
            place(
                self.gpu,
                matrix.data.part(done, part.bytes(tiled)),
                data,
                part,
                tiled,
                staging,
                weight.release,
            )
            done += part.bytes(tiled)
        return matrix

    def _check_room(self, nodes: list[Node], weight_bytes: int, cache_bytes: int) -> None:
        """Fails before the long upload. Logits are left out: there are few rows of them."""
        widest = max(node.width for node in nodes[:-1] or nodes)
        work_bytes = _FIXED_WORK_BYTES + _LIVE_ROW_SETS * MAX_ROWS * 4 * widest
        if (needed := weight_bytes + cache_bytes + work_bytes) > self.gpu.memory()[0]:
            sizes = {"weights": weight_bytes, "KV cache": cache_bytes, "work": work_bytes}
            parts = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in sizes.items())
            raise self.gpu.out_of_memory(f"the model ({parts})", needed)
