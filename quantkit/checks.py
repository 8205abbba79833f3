"""Checks on the numbers that callers pass."""

import math
from numbers import Integral, Real

from quantkit.errors import ArgumentError

CHUNK_SIZE = 512  # llama.cpp's, for importance and perplexity
MAX_CONTEXT = 1 << 24
MAX_SLOTS = 256
MAX_SNAPSHOTS = 1024
MAX_IMAGE_TOKENS = 16384
MAX_THREADS = 1024
CACHE_TYPES = ("f16", "q8_0", "q4_0")
POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of GGUF's pooling_type


def check_number(name: str, value: float, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and value != math.inf:
        return
    limits = f"of {low:,} or more" if high == math.inf else f"from {low:,} to {high:,}"
    raise ArgumentError(f"{name} is {value!r}. Give a {'whole ' if whole else ''}number {limits}.")
