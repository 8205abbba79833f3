"""What an unpack function sees: a block's fields, in units of up to 4 bytes, with one row to a lane."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

from quantkit.kernels.cpu.compiler import simd
from quantkit.kernels.cpu.compiler.memory import GROUP
from quantkit.kernels.cpu.compiler.values import Value
from quantkit.reference.types import GGMLType


@dataclass(frozen=True)
class Field:
    offset: int
    size: int
    unit: int


def block_values(ggml_type: GGMLType) -> int:
    """Plain types have no blocks of their own, so they are read one group at a time."""
    return max(ggml_type.block_size, GROUP)


def block_bytes(ggml_type: GGMLType) -> int:
    return ggml_type.row_bytes(block_values(ggml_type))


@cache
def _fields(ggml_type: GGMLType) -> dict[str, Field]:
    if ggml_type.layout.fields is None:
        return {"values": Field(0, block_bytes(ggml_type), ggml_type.block_bytes)}
    return {
        name: Field(offset, dtype.itemsize, math.gcd(dtype.itemsize, 4))
        for name, (dtype, offset, *_) in ggml_type.layout.fields.items()
    }


class Block(ABC):
    """One block of every row of a tile."""

    def __init__(self, ggml_type: GGMLType) -> None:
        self.ggml_type = ggml_type

    @abstractmethod
    def read(self, offset: int, size: int) -> Value:
        """The unsigned number at that place of each row's block, as the file lays it out."""

    def unit(self, name: str, index: int = 0) -> Value:
        """Unsigned: a 32-bit word of the field, or all of it if it is shorter, or one plain value."""
        field = _fields(self.ggml_type)[name]
        assert index * field.unit < field.size
        return self.read(field.offset + index * field.unit, field.unit)

    def words(self, name: str, first: int, count: int) -> list[Value]:
        return [self.unit(name, first + index) for index in range(count)]

    def half(self, name: str) -> Value:
        return simd.from_half(self.unit(name))
