"""Causal convolution, the gated delta rule and Mamba-2. Each is one launch, for any step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided

MAX_TAPS = 16
MAX_KEY_SIZE = 512
"""Of a head of the delta rule, or Mamba-2's state size: a warp holds a column in registers."""

_THREADS = 128
_CONV_TILE = 16
_KEYS_PER_LANE = 16


@dataclass(frozen=True)
class Runs:
    """A step's `run_tables` in device memory. Only the counts are fixed in a recorded launch."""

    tables: Buffer
    rows: int
    chain_count: int
    spare_chains: int = 0
    """So many of them may be empty."""

    @property
    def arguments(self) -> tuple[Buffer, Buffer]:
        return self.tables.part(table_bytes(self.rows, 0)), self.tables


def table_bytes(rows: int, chain_count: int) -> int:
    return 12 * (rows + chain_count)


def run_tables(
    state_runs: NDArray[np.int64], least_rows: int = 0, least_chains: int = 0
) -> tuple[NDArray[np.int32], int]:
    """The places of the rows, then the chains, as in `src/state_runs.cuh`; and the count of chains.

    They are padded with rows that are in no chain, and with empty chains.
    """
    places: list[int] = []
    chains: list[int] = []
    last_target = None
    for first, rows, source, target in state_runs.tolist():
        if source != last_target:
            chains += first, first, source
        chains[-2], last_target = first + rows, target
        for row in range(first, first + rows):
            places += row - chains[-3], first + rows - 1, target
    places += [0, -1, -1] * (least_rows - len(places) // 3)
    chains += [1, 1, -1] * (least_chains - len(chains) // 3)
    return np.array(places + chains, np.int32), len(chains) // 3


@dataclass(frozen=True)
class ConvShape:
    width: int
    taps: int
    dilation: int = 1

    @property
    def slot_bytes(self) -> int:
        return 4 * (self.taps - 1) * self.width

    @property
    def kernel(self) -> CudaKernel:
        return CudaKernel.of("causal_conv", _THREADS, taps=self.taps, dilation=self.dilation, tile=_CONV_TILE)


@dataclass(frozen=True)
class ScanShape:
    """Mamba-2's groups are the key heads, and its state size is the key size. See `src/scan.cuh`."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool = False
    """Head j uses key head `j % key_heads`. Otherwise consecutive heads share one."""
    by_channel: bool = False
    """Each of a head's keys has a decay of its own."""

    @property
    def lanes(self) -> int:
        return next((lanes for lanes in (8, 16) if self.key_size <= lanes * _KEYS_PER_LANE), 32)

    @property
    def pieces(self) -> int:
        return blocks_for(self.key_size, 4 * self.lanes)

    @property
    def blocks(self) -> int:
        """For one sequence."""
        return self.heads * blocks_for(self.value_size, 2 * _THREADS // self.lanes)

    @property
    def slot_bytes(self) -> int:
        return self.blocks * _THREADS * 2 * self.pieces * 16

    def kernel(self, name: str) -> CudaKernel:
        return CudaKernel.of(name, _THREADS, lanes=self.lanes, pieces=self.pieces, by_channel=self.by_channel)


def causal_conv(
    shape: ConvShape,
    out: Rows,
    state: Buffer,
    runs: Runs,
    x: Rows,
    kernel: Buffer,
    bias: Buffer | None,
    *,
    silu: bool,
) -> Launch:
    longest_chain = runs.rows - (runs.chain_count - runs.spare_chains) + 1
    tiles = blocks_for(runs.rows, _CONV_TILE) if longest_chain > shape.taps else 0
    blocks = (runs.chain_count + tiles) * blocks_for(shape.width, _THREADS)
    step = (*runs.arguments, runs.chain_count, runs.rows)
    inputs = (*strided(x), kernel, bias, shape.width, silu)
    return Launch(shape.kernel, blocks, *strided(out), state, *step, *inputs)


def delta_rule(
    shape: ScanShape,
    out: Rows,
    state: Buffer,
    runs: Runs,
    qkv: tuple[Rows, Rows, Rows],
    log_decay: Rows,
    beta: Rows,
    epsilon: float,
) -> Launch:
    return _scan("delta_rule", shape, out, state, runs, (*qkv, beta), *strided(log_decay), float(epsilon))


def mamba2(
    shape: ScanShape,
    out: Rows,
    state: Buffer,
    runs: Runs,
    xbc: tuple[Rows, Rows, Rows],
    dt: Rows,
    a: Buffer,
    d: Buffer,
) -> Launch:
    x, b, c = xbc
    return _scan("mamba2", shape, out, state, runs, (c, b, x, dt), a, d)


def _scan(
    name: str,
    shape: ScanShape,
    out: Rows,
    state: Buffer,
    runs: Runs,
    inputs: tuple[Rows, ...],
    *own: Argument,
) -> Launch:
    sources = [argument for rows in inputs for argument in strided(rows)]
    sizes = (shape.heads, shape.key_heads, shape.key_size, shape.value_size, shape.tiled)
    arguments = (*strided(out), state, *runs.arguments, *sources, *sizes, *own)
    return Launch(shape.kernel(name), runs.chain_count * shape.blocks, *arguments)


def recurrent_kernels() -> list[CudaKernel]:
    """At the sizes of real models, and at the limits, which need the most registers."""
    scans = [ScanShape(1, 1, key_size, 1) for key_size in (128, 256, MAX_KEY_SIZE)]
    return [
        *(ConvShape(1, taps).kernel for taps in (3, 4, MAX_TAPS)),
        *(shape.kernel(name) for name in ("delta_rule", "mamba2") for shape in scans),
        ScanShape(1, 1, 128, 1, by_channel=True).kernel("delta_rule"),
    ]
