"""What the CPU's matmul promises beyond being right."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import quantkit
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.reference.decode import decode
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import type_named
from tests.kernels.harness import INT8_NMSE, nmse


def test_bits_depend_on_neither_tokens_nor_threads_nor_layout(ggml_type):
    rng = np.random.default_rng(0)
    mapped = Matrix.of(random_blocks(ggml_type, 70, 1280, rng, deviation=3), ggml_type)
    tiled = mapped.repacked(threads=1)
    x = rng.standard_normal((600, 1280), dtype=np.float32)
    want = multiply(x, mapped, threads=1)
    for tokens, threads in [(1, 1), (2, 3), (3, 2), (4, 5), (16, 2), (31, 1), (32, 2), (37, 1), (600, 3)]:
        np.testing.assert_array_equal(multiply(x[-tokens:], tiled, threads), want[-tokens:])


@pytest.mark.parametrize("tokens", [1, 7])
def test_q6_k_sums_that_fill_16_bits_are_exact(cpu, tokens):
    """AVX2 takes the zero point off in 16 bits, where codes of 63 wrap around on the way."""
    q6_k = type_named("Q6_K")
    blocks = np.zeros((2, 1), q6_k.layout)
    blocks["d"], blocks["scales"] = 1, 1
    blocks["ql"][1] = blocks["qh"][1] = 0xFF
    matrix = Matrix.of(blocks.view(np.uint8), q6_k).repacked(threads=1)
    for signs in ([1], [-1], [1, 1, -1, -1], [1, 1, -1, 0]):
        x = np.resize(np.array(signs, np.float32) * 127, (tokens, 256))
        np.testing.assert_array_equal(multiply(x, matrix), np.outer(x.sum(axis=1), [-32, 31]))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("edge", ["start", "end"])
def test_nothing_outside_the_weights_is_read(ggml_type, edge):
    """A tensor can begin or end with its mapping, where one byte too many is a crash."""
    rng = np.random.default_rng(1)
    source = random_blocks(ggml_type, 3, 256, rng, deviation=3)
    memory = np.frombuffer(mmap.mmap(-1, 6 * mmap.PAGESIZE), np.uint8)
    for page in (0, 5):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    first = mmap.PAGESIZE if edge == "start" else 5 * mmap.PAGESIZE - source.size
    data = memory[first : first + source.size].reshape(source.shape)
    data[:] = source
    x = rng.standard_normal((4, 256), dtype=np.float32)
    np.testing.assert_array_equal(quantkit.dequantize(data, ggml_type.name), decode(source, ggml_type))
    want = quantkit.matmul(x, source, ggml_type.name)
    np.testing.assert_array_equal(quantkit.matmul(x, data, ggml_type.name), want)
    np.testing.assert_array_equal(multiply(x, Matrix.of(data, ggml_type).repacked(threads=1)), want)


def test_offsets_beyond_32_bits():
    """The rows of a [256, 2048, 7168] expert tensor. Pages that are only read take no memory."""
    rng, q8_0 = np.random.default_rng(2), type_named("Q8_0")
    data = np.zeros((256 * 2048 + 50_000, q8_0.row_bytes(7168)), np.uint8)
    assert data.size > 1 << 32
    data[-40:] = random_blocks(q8_0, 40, 7168, rng)
    x = rng.standard_normal((1, 7168), dtype=np.float32)
    got = quantkit.matmul(x, data, "Q8_0")
    assert not got[:, :-40].any()
    assert nmse(got[:, -40:], x @ decode(data[-40:], q8_0).T) < INT8_NMSE


def test_repacking_in_pieces_reports_them(monkeypatch):
    monkeypatch.setattr("quantkit.kernels.cpu.matrix._REPACK_BYTES", 5000)
    rng, q4_k, done = np.random.default_rng(3), type_named("Q4_K"), []
    mapped = Matrix.of(random_blocks(q4_k, 150, 256, rng), q4_k)
    x = rng.standard_normal((3, 256), dtype=np.float32)
    np.testing.assert_array_equal(multiply(x, mapped.repacked(2, consumed=done.append)), multiply(x, mapped))
    assert done == [64 * 144, 128 * 144, 150 * 144]
