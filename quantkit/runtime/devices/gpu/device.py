"""A GPU's weights, KV cache and recurrent state, for either GPU backend."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import numpy as np

from quantkit import graph
from quantkit.errors import UnsupportedError
from quantkit.graph.derived import source_of
from quantkit.graph.nodes import StateShape
from quantkit.graph.recording import Segment
from quantkit.graph.rope import Rope
from quantkit.graph.weights import Weight, Weights
from quantkit.kernels.cuda import attention, recurrent, routing
from quantkit.kernels.cuda.arrays import GpuBackend, on_gpu_type
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.cuda.upload import place
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import Buffer
from quantkit.kernels.gpu.matrix import Matrix, Shape
from quantkit.runtime.devices.buffers import Buffers
from quantkit.runtime.devices.device import Bytes, Capacity, Device, Store, Taps
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.devices.gpu.layout import GpuLayout, Names, Stack
from quantkit.runtime.devices.gpu.offload import Offload
from quantkit.runtime.devices.gpu.program import GpuProgram
from quantkit.runtime.devices.gpu.recurrent import Recurrent, shape_of, state_sizes


class GpuDevice(Device):
    def __init__(self, weights: Weights, capacity: Capacity, backend: GpuBackend) -> None:
        super().__init__(weights, capacity)
        self.gpu, self.kernels = backend.gpu, backend.kernels
        self.allocate = backend.gpu.allocate
        """`Buffers` lends only what the same function made, and `gpu` becomes a new variant at each proof."""
        self.attention_winners: dict[tuple[Heads, bool], Choices] = {}
        """By whether they are for decoding."""
        self.matrices: dict[Stack, Matrix] = {}
        self.vectors: dict[Names, Buffer] = {}
        self.caches: dict[graph.CacheShape, list[Buffer]] = {}
        self.states: dict[StateShape, Buffer] = {}
        self.speeds: dict[Rope, Buffer] = {}
        self.head_numbers: dict[int, Buffer] = {}
        """By count of heads: 0, 1, ... for each row of a step."""
        self._offload: Offload | None = None
        self._has_work_memory = False

    @property
    def offload(self) -> Offload:
        assert self._offload, "only a device that was given one can stream or cache weights"
        return self._offload

    @offload.setter
    def offload(self, offload: Offload) -> None:
        self._offload = offload

    def work_memory(self) -> tuple[Buffers, Workspace]:
        """For a new program."""
        if not (self._offload and self._offload.is_shared):
            return Buffers(), Workspace(self.gpu)
        self._has_work_memory = True
        return self._offload.buffers, self._offload.workspace

    def load(self, segments: Sequence[Segment], taps: Taps) -> GpuProgram:
        layout = GpuLayout(self.weights, segments, self.capacity)
        stacks = chain(*layout.stacks.values())
        shapes = {stack: stack.shape(self.weights) for stack in stacks if stack not in self.matrices}
        vectors = {names: 4 * width for names, width in layout.vectors.items() if names not in self.vectors}
        caches = {cache: sizes for cache, sizes in layout.caches.items() if cache not in self.caches}
        states = state_sizes(layout.nodes, self.capacity.state_slots)
        states = {state: size for state, size in states.items() if state not in self.states}
        check_sizes(layout)
        has_work = self._has_work_memory and self.offload.is_shared
        with self.gpu as gpu:
            self._check_room(
                gpu_memory.taken([*(s.tiled_bytes for s in shapes.values()), *vectors.values()]),
                gpu_memory.taken(chain(*caches.values())),
                gpu_memory.taken(states.values()),
                0 if has_work else gpu_memory.work_bytes(layout),
            )
            # Each has its own allocation: the driver packs small ones, and sanitizers can see their ends.
            staging = Workspace(gpu)
            self.matrices |= {stack: self._load(stack, shape, staging) for stack, shape in shapes.items()}
            del staging
            for names in vectors:
                self.vectors[names] = gpu.upload(
                    np.concatenate([self.weight(n).decoded() for n in names], None)
                )
            for cache, sizes in caches.items():
                self.caches[cache] = [gpu.allocate(size, "the KV cache") for size in sizes]
                for buffer in self.caches[cache]:
                    gpu.zero(buffer)  # decoding loads whole tiles, and ignores the cells past the end
            for state, size in states.items():
                self.states[state] = gpu.allocate(size, "the recurrent state")
                gpu.zero(self.states[state])
            self._load_tables(layout)
            if layout.offloaded:
                self.offload.load(gpu, layout, self.weights)
            return GpuProgram(self, layout, taps)

    def _tables(self, kind: Store) -> list[tuple[Buffer, int]]:
        """Each with the bytes of one page or slot."""
        if kind is Store.STATES:
            return [(buffer, buffer.size // self.capacity.state_slots) for buffer in self.states.values()]
        return [
            (buffer, buffer.size // self.capacity.pages_of(cache))
            for cache, buffers in self.caches.items()
            if self.capacity.is_windowed(cache) == (kind is Store.WINDOW_PAGES)
            for buffer in buffers
        ]

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        for cache, size in self._tables(Store.WINDOW_PAGES if windowed else Store.PAGES):
            self.gpu.copy(cache.part(target * size, size), cache.part(source * size, size))

    def item_bytes(self, kind: Store) -> int:
        return sum(size for _, size in self._tables(kind))

    def read(self, kind: Store, numbers: Sequence[int]) -> Bytes:
        data = np.empty((len(numbers), self.item_bytes(kind)), np.uint8)
        for buffer, part in self._pieces(kind, numbers, data):
            part[:] = self.gpu.download(buffer, part.shape, np.uint8)
        return data

    def write(self, kind: Store, numbers: Sequence[int], data: Bytes) -> None:
        for buffer, part in self._pieces(kind, numbers, data):
            self.gpu.upload(part, buffer)

    def _pieces(self, kind: Store, numbers: Sequence[int], data: Bytes) -> Iterator[tuple[Buffer, Bytes]]:
        """Places on the GPU and in `data`. Consecutive numbers travel in one copy."""
        tables = self._tables(kind)
        starts = [i for i, number in enumerate(numbers) if not i or number != numbers[i - 1] + 1]
        for (buffer, size), part in zip(tables, self._parts(data, [size for _, size in tables]), strict=True):
            for start, stop in pairwise([*starts, len(numbers)]):
                yield buffer.part(int(numbers[start]) * size, (stop - start) * size), part[start:stop]

    def replace_weight(self, name: str, weight: Weight) -> None:
        super().replace_weight(name, weight)
        if self._offload:
            self._offload.forget(name)
        self.vectors = {names: vector for names, vector in self.vectors.items() if name not in names}
        self.matrices = {
            s: matrix for s, matrix in self.matrices.items() if name not in map(source_of, s.names)
        }

    def _load(self, stack: Stack, shape: Shape, staging: Workspace) -> Matrix:
        offset = 0
        matrix = Matrix(shape, self.gpu.allocate(shape.tiled_bytes, "the weights"))
        for name in stack.names:
            weight, part = self.weight(name), Stack((name,), stack.experts).shape(self.weights)
            data, _ = on_gpu_type(weight.data, weight.ggml_type)
            if len(stack.names) == 1 or stack.experts == 1:
                into = matrix.data.part(offset, part.tiled_bytes)
                place(self.gpu, into, data, part, staging, weight.release)
            else:
                one, stride = (
                    Shape(part.ggml_type, part.rows, part.columns),
                    matrix.data.size // stack.experts,
                )
                for expert, rows in enumerate(np.split(data, stack.experts)):
                    into = matrix.data.part(expert * stride + offset, one.tiled_bytes)
                    place(self.gpu, into, rows, one, staging)
                if weight.release:
                    weight.release(weight.data.nbytes)
            offset += into.size
        return matrix

    def _load_tables(self, layout: GpuLayout) -> None:
        for node in layout.nodes:
            if isinstance(node, graph.Attention) and node.rope not in self.speeds:
                self.speeds[node.rope] = self.gpu.upload(
                    attention.rope_speeds(node.rope.frequencies, node.rope.axes)
                )
            if isinstance(node, graph.HeadMatmul) and node.heads not in self.head_numbers:
                numbers = np.tile(np.arange(node.heads, dtype=np.int32), self.capacity.rows)
                self.head_numbers[node.heads] = self.gpu.upload(numbers)

    def _check_room(self, weight_bytes: int, cache_bytes: int, state_bytes: int, work_bytes: int) -> None:
        """Fails before the long upload."""
        if (needed := weight_bytes + cache_bytes + state_bytes + work_bytes) > self.gpu.memory()[0]:
            sizes = {
                "weights": weight_bytes,
                "KV cache": cache_bytes,
                "state": state_bytes,
                "work": work_bytes,
            }
            parts = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in sizes.items() if size)
            raise self.gpu.out_of_memory(f"the model ({parts})", needed)


def check_sizes(layout: GpuLayout) -> None:
    """Against what the kernels' shared memory and registers hold."""
    heads = (max(heads.key_size, heads.value_size) for heads in layout.heads.values())
    experts = (node.router.experts for node in layout.nodes if isinstance(node, graph.Experts))
    shapes = [shape_of(node) for node in layout.nodes if isinstance(node, Recurrent)]
    taps = (shape.taps for shape in shapes if isinstance(shape, recurrent.ConvShape))
    keys = (shape.key_size for shape in shapes if isinstance(shape, recurrent.ScanShape))
    for what, sizes, limit in (
        ("values in a head", heads, attention.MAX_HEAD_SIZE),
        ("experts", experts, routing.MAX_EXPERTS),
        ("taps in a convolution", taps, recurrent.MAX_TAPS),
        ("keys in a head of recurrent state", keys, recurrent.MAX_KEY_SIZE),
    ):
        if (most := max(sizes, default=0)) > limit:
            raise UnsupportedError(f"The GPU kernels take {limit:,} {what}, not {most:,}. Use --device cpu.")
