"""Checks on the numbers that callers pass."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real

from quantkit.errors import ArgumentError

AUTO = "auto"
CHUNK_SIZE = 512  # llama.cpp's, for importance and perplexity
MAX_CONTEXT = 1 << 24
MAX_SLOTS = 256
MAX_SNAPSHOTS = 1024
MAX_IMAGE_TOKENS = 16384
MAX_THREADS = 1024
CACHE_TYPES = ("f16", "q8_0", "q4_0")
EFFORTS = ("low", "medium", "high")  # of quantizing
POOLINGS = ("none", "mean", "cls", "last", "rank")  # in the order of GGUF's pooling_type
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) ?(?:([kmgt])(i?))?b?", re.I)


def check_number(name: str, value: float, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and value != math.inf:
        return
    limits = f"of {low:,} or more" if high == math.inf else f"from {low:,} to {high:,}"
    raise ArgumentError(f"{name} is {value!r}. Give a {'whole ' if whole else ''}number {limits}.")


def bytes_of(size: float | str) -> int:
    """24GiB counts in powers of 1024. 24GB and 24G count in powers of 1000, as llama.cpp does."""
    if not isinstance(size, str):
        check_number("A size in bytes", size, 0)
        return int(size)
    if not (match := _SIZE.fullmatch(size.strip())):
        raise ArgumentError(f"{size!r} is not a size. Write it like 24GiB, 24GB, 800M or in bytes.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    base: int = 1024 if binary else 1000
    return int(Fraction(number) * base**power)
