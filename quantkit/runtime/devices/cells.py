"""The caches of `StoreCells` nodes, which have the same layout on the CPU and on a GPU."""

from quantkit.errors import UnsupportedError
from quantkit.graph import CacheShape
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.device import Capacity


def holds_cells(shape: CacheShape) -> bool:
    return shape.kind != "attention"


def page_bytes(shape: CacheShape, capacity: Capacity) -> list[int]:
    """Of the keys, and of the values if there are any."""
    parts = (shape.key_size, capacity.key_type), (shape.value_size, capacity.value_type)
    for flag, (size, kind) in zip(("-ctk", "-ctv"), parts, strict=True):
        if size and kind == "q4_0":
            raise UnsupportedError(
                f"{flag} q4_0 is not supported for models with sparse attention. Use q8_0 or f16."
            )
    cells = shape.kv_heads * shape.cells_in(PAGE)
    return [cells * type_named(kind).row_bytes(size) for size, kind in parts if size]
