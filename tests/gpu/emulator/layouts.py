"""Where CuTe puts a matrix in registers and shared memory, according to the package `tensor-layouts`."""

from functools import cache

import numpy as np
from tensor_layouts import Layout, Swizzle, size
from tensor_layouts.atoms_nv import gmma_c_layout

# The package has the algebra but not these, which are CUTLASS's canonical layouts of the 128-byte swizzle
# (cute/atom/mma_traits_sm90_gmma.hpp). Each takes (M or N, K) to the place of a 16-bit value.
K_MAJOR = Layout(((8, 8), (8, 8)), ((64, 512), (1, 8)))
MN_MAJOR = Layout(((8, 8), (8, 8)), ((1, 8), (64, 512)))


@cache
def table(layout):
    """[first mode, second mode]"""
    values = np.array([layout(index) for index in range(size(layout))])
    return values.reshape(np.prod(layout.shape[0]), -1, order="F")


def held(matrix, layout):
    """[threads, values]"""
    return np.ascontiguousarray(matrix.ravel(order="F")[table(layout)])


def held_by_warpgroups(matrix):
    """One to each 64 rows. Sums lie so, and CUTLASS's ALayout_64x16 says the same of an A in registers."""
    n = matrix.shape[1]
    where = table(gmma_c_layout(n))
    return np.ascontiguousarray(
        np.vstack([part.ravel(order="F")[where] for part in matrix.reshape(-1, 64, n)])
    )


def swizzled(squares, layout):
    """16-bit [..., 64, 64] as shared memory holds them."""
    swizzle = Swizzle(3, 4, 3)
    where = [swizzle(2 * place) // 2 for place in table(layout).ravel().tolist()]
    return np.ascontiguousarray(squares.reshape(-1, 64 * 64)[:, np.argsort(where)])


def encoded(values, kind):
    if kind == "bf16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype({"s8": np.int8, "f16": np.float16, "tf32": np.float32}[kind])
