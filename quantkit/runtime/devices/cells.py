"""The caches of `StoreCells` nodes, which have the same layout on the CPU and on a GPU."""

from quantkit.graph import CacheShape
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.devices.device import Capacity


def holds_cells(shape: CacheShape) -> bool:
    return shape.kind != "attention"


def page_bytes(shape: CacheShape, capacity: Capacity) -> list[int]:
    """Of the keys, and of the values if there are any."""
    parts = (shape.key_size, capacity.key_type), (shape.value_size, capacity.value_type)
    cells = shape.kv_heads * shape.cells_in(PAGE)
    return [cells * type_named(kind).row_bytes(size) for size, kind in parts if size]
