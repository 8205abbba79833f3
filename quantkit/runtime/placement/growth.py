"""How far the context can grow in the memory that a layout leaves spare."""

from bisect import bisect_left
from collections.abc import Mapping

from quantkit.runtime.cache.step import pages_for
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.caches import caches_of, page_bytes
from quantkit.runtime.placement.layout import Placement, Share
from quantkit.runtime.placement.placer import Placer

_STRIDE = 1024  # so that a little more or less free memory changes nothing
_MOST_LEFT_ON_GPU = 1 << 30


def grown_context(
    placer: Placer,
    base: Placement,
    least: int,
    most: int,
    reserved: Mapping[str, int],
    *,
    may_lose_gpus: bool,
) -> int:
    """The longest, within those, that moves no weights from where `base` has them with `least`."""
    sizes = placer.caches
    caches = {device: list(caches_of(share.nodes)) for device, share in base.shares.items()}
    every = list(caches_of(placer.recording.nodes))

    def needs(context: int) -> dict[str, int]:
        capacity = sizes.capacity(pages := pages_for(context))
        loads = {
            device: sum(capacity.pages_of(cache) * page_bytes(cache, capacity) for cache in own)
            for device, own in caches.items()
        }
        return loads | {CPU: loads[CPU] + sizes.host_bytes(every, pages)}

    gpus = [device for device in base.used if device != CPU]
    asked = (placer.settings.moe_cache_mib or 0) << 20
    reserved = {
        device: reserved.get(device, 0) + (device in gpus and asked // len(gpus)) for device in caches
    }
    limits = {device: need + _usable(base.shares[device], reserved) for device, need in needs(least).items()}

    def is_too_long(context: int) -> bool:
        loads = needs(context)
        # If a card fails its checks, its cache goes to RAM.
        overflows_ram = may_lose_gpus and sum(loads.values()) > base.shares[CPU].memory.capacity
        return overflows_ram or any(load > limits[device] for device, load in loads.items())

    longer = [*range(least + _STRIDE, most, _STRIDE), most]
    count = bisect_left(longer, True, key=is_too_long)
    while count and not _is_as_good(placer.place(longer[count - 1]), base):  # the sum misses work buffers
        count = 3 * count // 4
    return longer[count - 1] if count else least


def _usable(share: Share, reserved: Mapping[str, int]) -> int:
    """A quarter of what is spare is left to other programs."""
    left = (spare := max(-share.excess - reserved.get(share.memory.device, 0), 0)) // 4
    return spare - (left if share.memory.device == CPU else min(left, _MOST_LEFT_ON_GPU))


def _is_as_good(layout: Placement, base: Placement) -> bool:
    return (
        layout.used == base.used
        and layout.capacity.rows >= base.capacity.rows
        and layout.shares[CPU].footprint.weight_bytes <= base.shares[CPU].footprint.weight_bytes
        and all(layout.shares[device].excess <= 0 for device, old in base.shares.items() if old.excess <= 0)
    )
