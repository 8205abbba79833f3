"""The pages and slots of several devices as one, and the window pages that wait in host memory."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from quantkit.graph.recording import Segment
from quantkit.runtime.cache.step import Store
from quantkit.runtime.devices.device import Bytes, Device


class Stores:
    """See `Runner`. The devices must have loaded their segments."""

    def __init__(self, segments: Mapping[Device, Sequence[Segment]]) -> None:
        self._holders = segments
        self._window_page_count = max((device.capacity.window_page_count for device in segments), default=0)
        self._on_host: dict[int, Bytes] = {}

    @property
    def layout(self) -> str:
        parts = []
        for device, segments in self._holders.items():
            nodes, capacity = [node for each in segments for node in each.nodes], device.capacity
            if kept := [shape for node in nodes for shape in (node.cache, node.state) if shape]:
                sizes = [device.item_bytes(kind) for kind in Store]
                parts.append((type(device).__name__, capacity.key_type, capacity.value_type, sizes, kept))
        return repr(parts)

    def item_bytes(self, kind: Store) -> int:
        return sum(device.item_bytes(kind) for device in self._holders)

    def _is_on_host(self, kind: Store, number: int) -> bool:
        return kind is Store.WINDOW_PAGES and number >= self._window_page_count

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        if windowed and self._is_on_host(Store.WINDOW_PAGES, max(source, target)):
            self.write(Store.WINDOW_PAGES, target, self.read(Store.WINDOW_PAGES, source))
        else:
            for device in self._holders:
                device.copy_page(source, target, windowed)

    def read(self, kind: Store, number: int) -> Bytes:
        if self._is_on_host(kind, number):
            return self._on_host[number]
        parts = [device.read(kind, [number])[0] for device in self._holders]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def write(self, kind: Store, number: int, data: Bytes) -> None:
        if self._is_on_host(kind, number):
            self._on_host[number] = data
            return
        *cuts, _ = accumulate(device.item_bytes(kind) for device in self._holders)
        for device, part in zip(self._holders, np.split(data, cuts), strict=True):
            device.write(kind, [number], part[None])
