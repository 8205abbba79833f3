"""Brings weights from RAM into a GPU's tiles, a wave at a time, while the GPU computes with the wave before.

Threads copy a wave as it lies in RAM into one of two pinned buffers, the copy stream sends that to its twin
on the card, and `repack` reorders it from there. So three waves are on their way at once.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from quantkit.kernels.cuda.upload import RowOrder, repack
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer, Launch
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.gpu.streams import Event, Pinned
from quantkit.runtime.devices.device import Bytes

_MOST_THREADS = 8  # which copy faster than any bus
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class HostMatrix:
    data: Bytes
    """A row for each matrix of the stack."""
    shape: Shape
    """Of one of them."""
    order: RowOrder

    def band(self, first: int, count: int) -> "HostMatrix":
        """Up to so many rows. Both numbers are whole tiles."""
        pitch, shape = self.order.pitch, replace(self.shape, rows=min(count, self.shape.rows - first))
        return replace(self, data=self.data[:, first * pitch : (first + count) * pitch], shape=shape)


class Load(NamedTuple):
    """Those matrices of the source go to the target, `stride` bytes apart."""

    source: HostMatrix
    numbers: Sequence[int]
    target: Buffer
    stride: int = 0


Wave: TypeAlias = Sequence[Load]


class _Lane:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.pinned, self.landing = Pinned(gpu, size), gpu.allocate(size, "streamed weights")
        self.arrived, self.repacked = Event(gpu), Event(gpu)
        self.copiers: list[Future[None]] = []


class Conveyor:
    def __init__(self, gpu: Gpu, size: int, threads: int) -> None:
        self.tiles = gpu.allocate(size, "streamed weights")
        """For a wave that is needed only until the next one. No wave is larger."""
        self.sent_bytes = 0
        self._lanes, self._turn = (_Lane(gpu, size), _Lane(gpu, size)), 0
        self._threads = min(threads, _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "quantkit")

    def deliver(self, gpu: Gpu, waves: Sequence[Wave]) -> Iterator[int]:
        """Gives each wave's number once launches would find it in its targets."""
        if not waves:
            return
        staged = self._stage(waves[0])
        for number in range(len(waves)):
            lane, size, repacks = staged
            for copier in lane.copiers:
                copier.result()
            lane.repacked.hold(gpu.copy_stream)
            try:
                lane.pinned.upload(lane.landing.part(0, size), gpu.copy_stream)
            finally:  # an interrupt must leave no copy that nothing waits for
                lane.arrived.record(gpu.copy_stream)
            self.sent_bytes += size
            lane.arrived.hold()
            try:
                gpu.run(repacks)  # by themselves: a matmul that starts early reads its weights at once
            finally:
                lane.repacked.record()
            if number + 1 < len(waves):
                staged = self._stage(waves[number + 1])
            yield number

    def _stage(self, wave: Wave) -> tuple[_Lane, int, list[Launch]]:
        """Starts to fill the next lane."""
        self._turn ^= 1
        lane, size, pieces, repacks = self._lanes[self._turn], 0, [], []
        for source, numbers, target, stride in wave:
            each = source.data.shape[1]
            shape, landed = replace(source.shape, experts=len(numbers)), size
            for number in numbers:
                into, matrix = lane.pinned.array[size : size + each], source.data[number]
                spans = (slice(first, first + _PIECE_BYTES) for first in range(0, each, _PIECE_BYTES))
                pieces += [(into[span], matrix[span]) for span in spans]
                size += each
            repacks.append(
                repack(target, stride, lane.landing.part(landed, size - landed), shape, source.order)
            )
        wait(lane.copiers)  # of a step that was interrupted
        lane.arrived.synchronize()
        lane.copiers = []
        for first in range(min(self._threads, len(pieces))):
            lane.copiers.append(self._pool.submit(_copy, pieces[first :: self._threads]))
        return lane, size, repacks


def _copy(pieces: Sequence[tuple[Bytes, Bytes]]) -> None:
    for target, source in pieces:
        np.copyto(target, source)
