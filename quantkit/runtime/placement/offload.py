"""Gives the GPUs room to work on the CPU's weights: buffers to stream them, and then a cache of experts.

It is settled after the context, so it changes neither that nor whether a model fits. Only what was placed
automatically ever makes way for it.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping

from quantkit import graph
from quantkit.runtime.cache.step import CPU_ROWS, PAGE, pages_for
from quantkit.runtime.devices.gpu.layout import stacks_of
from quantkit.runtime.devices.gpu.memory import PAGE_BYTES
from quantkit.runtime.devices.gpu.slots import LEAST_SLOTS, expert_bytes
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.placer import Placer
from quantkit.runtime.placement.recoding import only_recoded
from quantkit.runtime.placement.wording import size_text

_LOG = logging.getLogger("quantkit")
_STREAMED_ROWS = (4096, 2048, 1024, 512, CPU_ROWS)
_CARD_SHARE = 4  # streaming takes at most a quarter of a card
_DISPLACED_SHARE = 8  # and displaces at most an eighth of what the CPU holds, since decoding pays for it
_RAM_LEFT_SHARE = 8  # cached experts are in RAM too, but leave an eighth of it
# Beyond half of the experts, whole layers serve better: they need no word to the CPU.
_MOST_CACHED = 0.5

_ByGpu = dict[str, list[graph.Experts]]


def with_offload(
    placer: Placer, base: Placement, context: int, reserved: Mapping[str, int], *, may_cache: bool = True
) -> Placement:
    """`reserved` is what else is to find room on the GPUs."""
    layout, settings = base, placer.settings
    if CPU in base.used and base.used != [CPU] and not base.overfull_gpus:
        room = _Room(placer, base, pages_for(context), reserved)
        has_cache = may_cache and settings.moe_cache_mib != 0
        layout = room.for_cache() if has_cache else base
        layout = room.with_streaming(layout) if settings.op_offload else layout
        layout = room.with_cache(layout) if has_cache else layout
        layout = layout if layout.streamed or layout.cached else base
    got = sum(cache_bytes(placer, layout, device) for device in layout.used)
    if settings.moe_cache_mib and got < 0.75 * (settings.moe_cache_mib << 20):
        _LOG.warning(
            "The cache of experts has %s, not %s MiB. It is for layers on a GPU whose routed experts are on "
            "the CPU, and needs room: `quantkit plan` shows both.",
            *(size_text(got), f"{settings.moe_cache_mib:,}"),
        )
    return layout


def cache_bytes(placer: Placer, layout: Placement, device: str) -> int:
    return sum(layout.cached[node.down] * _each(placer, node) for node in layout.cached_on(device))


def _each(placer: Placer, node: graph.Experts) -> int:
    return expert_bytes(stacks_of(placer.weights, node), placer.weights)


class _Room:
    def __init__(self, placer: Placer, base: Placement, pages: int, reserved: Mapping[str, int]) -> None:
        self._placer, self._base, self._pages, self._reserved = placer, base, pages, reserved
        self._recording, self._gpus = placer.recording, [device for device in base.used if device != CPU]
        self._unreadable = only_recoded(base, placer.weights, placer.settings)
        self._asked: dict[str, int] = {}
        """Each GPU's part of a cache whose size was given."""

    def _spare(self, layout: Placement, device: str) -> int:
        return -layout.shares[device].excess - self._reserved.get(device, 0)

    def _fits(self, layout: Placement, kept: Mapping[str, int]) -> bool:
        """Weights that RAM could not hold anyway come from the file."""
        has_ram = layout.shares[CPU].excess <= 0 or self._base.shares[CPU].excess > 0
        return has_ram and all(self._spare(layout, gpu) >= kept.get(gpu, 0) for gpu in self._gpus)

    def _can_offload(self, node: graph.Node) -> bool:
        return self._recording.can_stream(node) and self._unreadable.isdisjoint(node.matrices)

    def for_cache(self) -> Placement:
        """Sends whole layers of experts back to RAM, so that their room serves all layers."""
        base, asked = self._base, self._placer.settings.moe_cache_mib
        (cacheable, movable), host = self._experts(base), base.shares[CPU]
        moved: dict[str, str] = {}
        ram = -host.excess - host.memory.capacity // _RAM_LEFT_SHARE
        whole = sum(map(self._bytes, cacheable.values()))
        for gpu, nodes in cacheable.items():
            room, held = self._spare(base, gpu), self._bytes(nodes)
            wanted = asked and (asked << 20) * held // whole
            for node in movable[gpu]:
                size = self._bytes([node])
                if size > ram or (room >= wanted if wanted else room + size > _MOST_CACHED * (held + size)):
                    break
                moved |= dict.fromkeys(node.weights, CPU)
                room, held, ram = room + size, held + size, ram - size
            if wanted:
                self._asked[gpu] = max(min(wanted, room, held), 0)
        return (
            self._placer.layout(self._pages, CPU_ROWS, base.homes, {**moved, **base.elsewhere})
            if moved
            else base
        )

    def with_streaming(self, plain: Placement) -> Placement:
        """For the longest steps that there is room for."""
        base, cells = self._base, self._pages * PAGE
        if not any(map(self._can_offload, plain.shares[CPU].nodes)):
            return plain
        on_cpu = base.shares[CPU].footprint.weight_bytes - base.shares[CPU].footprint.mapped_bytes
        for rows in [CPU_ROWS] if self._placer.caches.sees_all else _STREAMED_ROWS:
            if rows > CPU_ROWS and rows // 2 >= cells:
                continue
            layout = self._streaming(plain, rows)
            needs = {gpu: layout.shares[gpu].excess - plain.shares[gpu].excess for gpu in self._gpus}
            displaced = sum(max(need - max(self._spare(base, gpu), 0), 0) for gpu, need in needs.items())
            if displaced > on_cpu // _DISPLACED_SHARE or any(
                need > base.shares[gpu].memory.capacity // _CARD_SHARE for gpu, need in needs.items()
            ):
                continue
            if not self._fits(layout, self._asked) and (roomier := self._leaving(needs)):
                layout = self._streaming(roomier, rows)
            if self._fits(layout, self._asked):
                return layout
        return plain

    def _streaming(self, plain: Placement, rows: int) -> Placement:
        """A product goes to its layer's GPU, or else to the first."""
        recording, homes = self._recording, plain.home_of
        streamed = {
            recording.tensors[node]: self._gpus[0] if (home := homes[recording.stages[node]]) == CPU else home
            for node in plain.shares[CPU].nodes
            if self._can_offload(node)
        }
        return self._placer.layout(self._pages, rows, plain.homes, plain.elsewhere, streamed)

    def _leaving(self, needs: Mapping[str, int]) -> Placement | None:
        """Unless that would send the first attention to the CPU."""
        left = Counter(needs) + Counter(self._reserved) + Counter(self._asked)
        base, other = self._base, self._placer.leaving(left).place(self._pages * PAGE)
        return other if other.used == base.used and (CPU in base.homes or CPU not in other.homes) else None

    def with_cache(self, layout: Placement) -> Placement:
        cacheable, _ = self._experts(layout)
        if not cacheable:
            return layout

        def judged(cached: Mapping[str, int]) -> Placement:
            places = layout.homes, layout.elsewhere, layout.streamed
            return self._placer.layout(self._pages, layout.capacity.rows, *places, cached)

        least = judged({node.down: LEAST_SLOTS for nodes in cacheable.values() for node in nodes})
        cached: dict[str, int] = {}
        for gpu, nodes in cacheable.items():
            room = self._spare(least, gpu) + cache_bytes(self._placer, least, gpu)
            room -= sum(PAGE_BYTES for node in nodes if self._bytes([node]) >= PAGE_BYTES // 2)
            cached |= self._shared_out(nodes, min(room, self._asked.get(gpu, room)))
        return final if cached and self._fits(final := judged(cached), {}) else layout

    def _experts(self, layout: Placement) -> tuple[_ByGpu, _ByGpu]:
        """Those on the CPU that their layer's GPU may cache, and its own that may join them."""
        placer, homes = self._placer, layout.home_of
        cacheable, movable = defaultdict(list), defaultdict(list)
        for device, share in layout.shares.items():
            for node in share.nodes:
                home = homes[layout.stages[node]]
                if not (isinstance(node, graph.Experts) and home != CPU and self._can_offload(node)):
                    continue
                is_ours = (
                    node.down not in placer.pins and placer.settings.placement_options.gpu_layers is None
                )
                if device == CPU and (is_ours or placer.settings.moe_cache_mib):
                    cacheable[home].append(node)
                elif device == home and is_ours:
                    movable[home].append(node)
        return cacheable, movable

    def _bytes(self, nodes: list[graph.Experts]) -> int:
        return sum(node.router.experts * _each(self._placer, node) for node in nodes)

    def _shared_out(self, nodes: list[graph.Experts], room: int) -> dict[str, int]:
        """The same part of each layer, as nearly as it goes."""
        share = min(max(room, 0) / self._bytes(nodes), 1)
        slots = {node: int(share * node.router.experts) for node in nodes}
        slots = {node: count if count >= LEAST_SLOTS else 0 for node, count in slots.items()}
        room -= sum(count * _each(self._placer, node) for node, count in slots.items())
        for node in reversed(nodes):
            more = min(1 if slots[node] else LEAST_SLOTS, node.router.experts - slots[node])
            if (size := more * _each(self._placer, node)) <= room:
                slots[node], room = slots[node] + more, room - size
        return {node.down: count for node, count in slots.items() if count}
