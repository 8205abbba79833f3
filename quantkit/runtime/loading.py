"""Checks that a layout can run on this machine, says what it is, and makes its devices."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial

import psutil

from quantkit.errors import ArgumentError, DeviceMemoryError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph.recording import Recording
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.kernels.cpu.parallel.machine import usable_cores, usable_cpus
from quantkit.kernels.cpu.parallel.topology import decoding_cores
from quantkit.runtime.devices.device import Capacity, Device
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.layout import Placement, Share
from quantkit.runtime.placement.placer import Placer
from quantkit.runtime.placement.wording import contents_text, needs_text, size_text
from quantkit.runtime.plan import Plan

_LOG = logging.getLogger("quantkit")


def check_room(file: GGUFFile, layout: Placement, placer: Placer, settings: Settings) -> None:
    """Weights that RAM cannot hold only slow the model. A GPU's share and the KV cache have to fit."""
    host = layout.shares[CPU]
    if overfull := layout.overfull_gpus:
        context = _smaller_caches(placer, layout)
        raise DeviceMemoryError(
            f"{_shortage(overfull[0])} Use {context}a smaller model, or leave more to the CPU: "
            "`quantkit plan` shows what fits."
        )
    unmappable = host.footprint.kv_cache_bytes + host.footprint.state_bytes + host.footprint.work_bytes
    if unmappable > psutil.virtual_memory().total:
        state = ", state" * bool(host.footprint.state_bytes)
        raise ArgumentError(
            f"There is not enough memory for {file.path}: its KV cache{state} and work alone need "
            f"{size_text(unmappable)}, and {size_text(host.memory.capacity)} of RAM is free. "
            f"Use {_smaller_caches(placer, layout)}a smaller model."
        )
    if host.excess > 0 and host.segments and settings.choice != Choice("reference"):
        _LOG.warning(
            "The model needs %s of RAM (%s) and %s is free, so weights are read from the file as they are "
            "used, which is slower. A smaller type or context would avoid it.",
            size_text(host.footprint.total),
            needs_text(host.footprint),
            size_text(host.memory.capacity),
        )
    if unmappable > host.memory.capacity and host.footprint.kv_cache_bytes:
        _LOG.warning("Memory may run out before the context is full. Use a smaller one (-c).")


def _shortage(share: Share) -> str:
    return (
        f"{share.memory.title} is out of memory: {size_text(share.footprint.total)} is needed for the model "
        f"({needs_text(share.footprint)}), and {size_text(share.memory.capacity)} is free."
    )


def _smaller_caches(placer: Placer, layout: Placement) -> str:
    snapshots = "fewer snapshots (-ctxcp, -cram), or " * (layout.capacity.state_slots > 2)
    return snapshots + (
        f"a context (-c) of at most {most:,}, or " if (most := placer.largest_context()) else ""
    )


def unfit_gpu(file: GGUFFile, layout: Placement, placer: Placer, settings: Settings) -> str | None:
    """The first that fails the trials of its share, if the model may do without it."""
    for device in (device for device in layout.used if device != CPU):
        from quantkit.kernels.proof import UnfitGpuError
        from quantkit.runtime.devices.gpu.proof import prove_segments

        try:
            prove_segments(
                settings.choice_for(device), Weights(file), layout.shares[device].segments, layout.capacity
            )
        except UnfitGpuError as error:
            is_last = len(placer.all_gpus()) == 1
            if is_last and (settings.insists_on_gpu or settings.placement_options.needs_gpu):
                raise
            _LOG.warning("%s. %s", "Using the CPU" if is_last else f"Not using {device}", error)
            return device
    return None


def can_offload(file: GGUFFile, layout: Placement, settings: Settings) -> bool:
    """Whether its GPUs pass the trials of what they would stream or cache."""
    for device, programs in ((device, share.offloading) for device, share in layout.shares.items()):
        for segments in filter(None, programs):
            from quantkit.kernels.proof import UnfitGpuError
            from quantkit.runtime.devices.gpu.proof import prove_segments

            try:
                prove_segments(settings.choice_for(device), Weights(file), segments, layout.capacity)
            except (UnfitGpuError, UnsupportedError) as error:
                _LOG.warning("The CPU alone computes with the weights in RAM. %s", error)
                return False
    return True


def announce(layout: Placement, recording: Recording, settings: Settings) -> None:
    titles = {device: share.memory.title or "the CPU" for device, share in layout.shares.items()}
    gpus = [share for device, share in layout.shares.items() if device != CPU]
    if len(layout.used) > 1:
        for device in layout.used:
            size = size_text(layout.shares[device].footprint.total)
            _LOG.info("Using %s: %s (%s).", titles[device], contents_text(layout, recording, device), size)
        if layout.streamed:
            rows = f"{layout.capacity.rows:,}"
            _LOG.info(
                "Prompts stream the CPU's weights in steps of up to %s tokens, where that is quicker.", rows
            )
    elif layout.used != [CPU] and settings.choice is None:
        _LOG.info("Using %s.", titles[layout.used[0]])
    elif layout.used == [CPU] and gpus and not settings.placement_options.rules:
        most = max(gpus, key=lambda share: share.memory.capacity).memory
        _LOG.warning(
            "Using the CPU. %s has %s free, too little for a layer.", most.title, size_text(most.capacity)
        )
    if CPU not in layout.used and (settings.threads or settings.threads_batch):
        _LOG.warning("The whole model is on the GPU, so the thread count has no effect.")


def new_device(
    choice: Choice,
    weights: Weights,
    capacity: Capacity,
    settings: Settings,
    mapped: Collection[str],
    recoded: Collection[str],
) -> Device:
    if choice.ordinal is not None:
        from quantkit.runtime.devices.gpu.proof import ProvenGpuDevice

        return ProvenGpuDevice(weights, capacity, choice, str(settings.backend).lower() == "auto")
    if choice.backend == "reference":
        from quantkit.runtime.devices.reference.device import ReferenceDevice

        return ReferenceDevice(weights, capacity)
    from quantkit.runtime.devices.cpu.device import CpuDevice

    threads = int(settings.threads or decoding_cores())
    batch_threads = int(settings.threads_batch or settings.threads or usable_cores())
    if max(threads, batch_threads) > (processors := usable_cpus()):
        _LOG.warning("Only %d processors may be used, so more threads are slower. Use fewer.", processors)
    return CpuDevice(weights, capacity, threads, mapped, batch_threads, recoded)


def new_plan(layout: Placement, devices: Mapping[str, Device]) -> Callable[..., Plan]:
    """Takes a `Plan`'s arguments."""
    if not (layout.streamed or layout.cached):
        return Plan
    from quantkit.runtime.offloading import OffloadingPlan

    streamed = {tensor: devices[name] for tensor, name in layout.streamed.items()}
    return partial(OffloadingPlan, devices=list(devices.values()), streamed=streamed, cached=layout.cached)
