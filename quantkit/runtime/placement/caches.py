"""How large a model's caches are: pages, window pages, slots of state, and the snapshots of those."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace

from quantkit import graph
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.reference.types import type_named
from quantkit.runtime.cache.step import CPU_ROWS, PAGE, pages_for
from quantkit.runtime.cache.windows import WindowSizes
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.options.settings import Settings

_STEP_ROWS = 512  # llama.cpp's room for a step, beside the windows
_PACKED_TEXTS = 64  # in an encoder's step. Each takes a page, however short it is


def state_bytes(node: graph.Node) -> int:
    """What the node keeps in one slot."""
    return 4 * node.state.values if node.state else 0


def page_bytes(cache: graph.CacheShape, capacity: Capacity) -> int:
    key, value = type_named(capacity.key_type), type_named(capacity.value_type)
    cell = key.row_bytes(cache.key_size) + value.row_bytes(cache.value_size)
    return cache.cells_in(PAGE) * cache.kv_heads * cell


def caches_of(nodes: Iterable[graph.Node]) -> dict[graph.CacheShape, graph.Node]:
    """Each once, with the first node that writes it."""
    return {node.cache: node for node in reversed(list(nodes)) if node.cache}


def check_cache_types(file: GGUFFile, nodes: Iterable[graph.Node], settings: Settings) -> None:
    capacity, caches = settings.capacity(1), [node.cache for node in nodes if node.cache]
    for cache in caches:
        for flag, name, size in (
            ("-ctk", capacity.key_type, cache.key_size),
            ("-ctv", capacity.value_type, cache.value_size),
        ):
            if size % (block := type_named(name).block_size):
                raise ArgumentError(
                    f"{flag} {name} needs heads of a multiple of {block} values, and those of "
                    f"{file.path} have {size}. Use f16."
                )
    is_latent = caches and not any(cache.value_size for cache in caches)
    if is_latent and settings.cache_type_v and capacity.value_type != capacity.key_type:
        raise ArgumentError(
            f"{file.path} keeps keys and values in one latent cache, whose type -ctk sets. "
            "Give -ctv the same type, or leave it out."
        )


class CacheSizes:
    """Of the whole model, so the same on every rank. A step must be able to hold `least_rows`."""

    def __init__(self, nodes: Sequence[graph.Node], settings: Settings, least_rows: int = 0) -> None:
        self._sequences, self._types, self._least_rows = settings.parallel, settings.capacity(1), least_rows
        self.sees_all = any(isinstance(n, graph.Attention) and n.sight is graph.Sight.SEQUENCE for n in nodes)
        """Whether it is an encoder, which takes whole texts in a step."""
        windowed = [] if settings.swa_full or self.sees_all else [c for c in caches_of(nodes) if c.window]
        self._window = max((cache.window or 0 for cache in windowed), default=0)
        self._step_rows = _STEP_ROWS
        self._reach = pages_for(self._window - 1)
        self.state_bytes = sum(map(state_bytes, nodes))
        """Of one sequence."""
        size = self.state_bytes + (self._reach + 1) * sum(page_bytes(c, self._types) for c in windowed)
        self.snapshots = settings.snapshots(size) if size else 0
        # A draft needs a second slot, even with no snapshots.
        self.state_slots = max(settings.parallel + self.snapshots, 2) if self.state_bytes else 0

    def for_steps(self, rows: int) -> "CacheSizes":
        """With window pages for steps of so many rows, which would otherwise be cut up."""
        other = copy(self)
        other._step_rows = max(rows, _STEP_ROWS)
        return other

    @property
    def takes_snapshots(self) -> bool:
        return bool(self.state_bytes or self._window)

    def windows(self, page_count: int) -> WindowSizes | None:
        """None where a whole cache is asked for, or is no larger."""
        least = self._sequences * (self._reach + 1) + pages_for(max(CPU_ROWS, self._least_rows))
        count = max(least, pages_for(self._sequences * self._window + self._step_rows))
        if not self._window or count >= page_count:
            return None
        # A page is in one place at a time, so the host never needs many more than the devices lack.
        on_host = min(self.snapshots * (self._reach + 1), page_count - count + 2)
        return WindowSizes(self._reach, self._sequences, count, on_host, self._least_rows > 0)

    def capacity(self, page_count: int, rows: int = CPU_ROWS) -> Capacity:
        """For a context of so many pages, and steps of `rows` if nothing calls for others."""
        windows, cells = self.windows(page_count), page_count * PAGE
        return replace(
            self._types,
            page_count=page_count + _PACKED_TEXTS * self.sees_all,
            rows=max(rows, cells) if self.sees_all else min(max(rows, self._least_rows), cells),
            state_slots=max(self.state_slots, 1),
            window_page_count=windows.page_count if windows else 0,
        )

    def host_bytes(self, caches: Iterable[graph.CacheShape], page_count: int) -> int:
        """The most that the snapshots of these caches' windows take."""
        if not (windows := self.windows(page_count)):
            return 0
        return windows.host_page_count * sum(page_bytes(each, self._types) for each in caches if each.window)
