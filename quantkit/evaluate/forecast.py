"""What `quantkit plan` reports, as the JSON that docs/placement.md describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from quantkit.errors import ArgumentError, Error
from quantkit.format import GGUFFile
from quantkit.graph.weights import Weights
from quantkit.notices import each_notice_once, no_notices
from quantkit.runtime.cache.step import PAGE
from quantkit.runtime.distributed.hosts import Host, deal_layers
from quantkit.runtime.engine import Engine
from quantkit.runtime.fitting import default_context
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for, host_memory, measured_bandwidth
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.offload import cache_bytes
from quantkit.runtime.placement.pins import host_tensors
from quantkit.runtime.placement.placer import Placer
from quantkit.runtime.placement.recoding import recoded_matrices
from quantkit.runtime.placement.traffic import decode_seconds, streamed_bytes
from quantkit.runtime.placement.wording import contents_text, expert_layers_on, layers_on
from quantkit.sources.adapted import adapted

if TYPE_CHECKING:
    from quantkit.vision.projector import Projector

_USUAL_RAM_BANDWIDTH, _USUAL_VRAM_BANDWIDTH = 60e9, 500e9


@dataclass(frozen=True)
class _Part:
    """One host's."""

    placer: Placer
    layout: Placement
    recoded: Mapping[str, int]


class Forecaster:
    def __init__(
        self,
        settings: Settings,
        ram_bandwidth: float | None,
        vram_bandwidth: float | None,
        hosts: Sequence[Sequence[int]] = (),
    ) -> None:
        """`hosts` has the RAM, and then each GPU's memory, of every machine in a pipeline."""
        machines = [replace(settings, ram=ram, vram=vram) for ram, *vram in hosts] or [settings]
        self._settings = settings
        self.projector: Projector | str = ""
        self.draft: GGUFFile | None = None
        self._hosts = [Host(host_memory(each.ram), list(gpus_for(each))) for each in machines]
        self._gpus = [gpu for host in self._hosts for gpu in host.gpus]
        if vram_bandwidth and not self._gpus:
            raise ArgumentError("--vram-bandwidth has no GPU to apply to. Add --vram, or leave it out.")
        if settings.rank_split is not None and len(hosts) < 2:
            raise ArgumentError("--rank-split shares layers among hosts. Give --host for each, or drop it.")
        self._bandwidths: dict[str, tuple[float, str]] = {}
        kinds = [(CPU, ram_bandwidth, _USUAL_RAM_BANDWIDTH if settings.ram else None)]
        kinds += [
            (gpu.device, vram_bandwidth, _USUAL_VRAM_BANDWIDTH if settings.is_described else None)
            for gpu in self._gpus
        ]
        for device, given, usual in kinds:
            if bandwidth := given or usual:
                self._bandwidths[device] = bandwidth, "given" if given else "assumed"

    def _placers(self, engine: Engine, least: Engine) -> list[Placer]:
        """Layers are dealt before the default context has grown, as in a pipeline."""
        runs: Sequence[range | None] = [None]
        if len(self._hosts) > 1:
            runs = deal_layers(least, self._settings, [host.capacities for host in self._hosts])
        with each_notice_once():
            return [
                engine.placer(host.gpus, host.ram, run) for host, run in zip(self._hosts, runs, strict=True)
            ]

    def _parts(self, engine: Engine, least: Engine | None = None, *, offloads: bool = True) -> list[_Part]:
        weights, parts = Weights(engine.file), []
        for placer in self._placers(engine, least or engine):
            layout = placer.place(engine.context)
            layout = engine.offloaded(placer, layout) if offloads else layout
            parts.append(_Part(placer, layout, recoded_matrices(layout, weights, self._settings)))
        return parts

    def fits(self, file: GGUFFile) -> bool:
        """The report's verdict alone."""
        engine = Engine(file, self._settings, self.projector, self.draft)
        return all(part.layout.fits for part in self._parts(engine, offloads=False))

    def report(self, name: str, file: GGUFFile) -> dict[str, Any]:
        settings, least = self._settings, None
        file = adapted(file, settings)
        if settings.context is None:
            with no_notices():
                least = Engine(file, settings, self.projector, self.draft)
                contexts = [default_context(least, settings, each) for each in self._placers(least, least)]
            settings = replace(settings, context=min(contexts))
        engine = Engine(file, settings, self.projector, self.draft)
        parts = self._parts(engine, least)
        capacity, verdict = parts[0].layout.capacity, self._verdict(engine, parts)
        is_timed = verdict["estimated_decode_tokens_per_s"] is not None
        devices = [
            self._device(part, device, is_timed) | ({"host": number} if len(parts) > 1 else {})
            for number, part in enumerate(parts)
            for device in part.layout.shares
        ]
        home, size = engine.vision.home_in(parts[0].layout) if engine.vision else ("", 0)
        on_gpus = (part.placer.largest_context(gpus_only=True) for part in parts)
        return {
            "model": name,
            "architecture": file.architecture,
            **verdict,
            "context": engine.context,
            "trained_context": engine.trained_context,
            "max_context": min(part.placer.largest_context() for part in parts),
            "max_gpu_context": min(on_gpus) if all(host.gpus for host in self._hosts) else 0,
            "step_rows": min(part.layout.capacity.rows for part in parts),
            "kv_cache_bytes": sum(device["kv_cache_bytes"] for device in devices),
            "kv_cache_cells": capacity.page_count * PAGE,
            "window_cells": capacity.window_page_count * PAGE,
            "window_snapshots": engine.caches.snapshots if capacity.window_page_count else 0,
            "lookup_bytes": sum(file.tensors[name].nbytes for name in host_tensors(engine.recording, file)),
            "state_bytes": sum(device["state_bytes"] for device in devices),
            "state_sequences": self._settings.parallel if engine.state_slots else 0,
            "state_snapshots": max(engine.state_slots - self._settings.parallel, 0),
            "cache_type_k": capacity.key_type,
            "cache_type_v": capacity.value_type if _keeps_values(engine) else capacity.key_type,
            "estimated_decode_tokens_per_s_when_full": self._speed(engine, parts, engine.context),
            "image_encoder": {"device": home, "bytes": size} if home else None,
            "devices": devices,
        }

    def compare(self, repo: str, files: Mapping[str, GGUFFile | Error]) -> dict[str, Any]:
        """The report on the largest that fits, or else on the smallest, with a verdict on each."""
        quants, errors = [], []
        with each_notice_once():
            for label, file in files.items():
                try:
                    if isinstance(file, Error):
                        raise file
                    engine = Engine(adapted(file, self._settings), self._settings, self.projector, self.draft)
                    quants.append({"name": label, **self._verdict(engine, self._parts(engine))})
                except Error as error:
                    errors.append({"name": label, "fits": False, "error": str(error)})
            if not quants:
                raise Error(f"No GGUF model of {repo} can be planned. {errors[0]['error']}")
            quants.sort(key=lambda quant: quant["tensor_bytes"])
            best = next((quant for quant in reversed(quants) if quant["fits"]), quants[0])["name"]
            file = files[best]
            assert isinstance(file, GGUFFile)
            return self.report(f"{repo}:{best}", file) | {"quants": quants + errors}

    def _verdict(self, engine: Engine, parts: Sequence[_Part]) -> dict[str, Any]:
        return {
            "fits": all(part.layout.fits for part in parts),
            "tensor_bytes": sum(tensor.nbytes for tensor in engine.file.tensors.values()),
            "estimated_decode_tokens_per_s": self._speed(engine, parts, 0),
        }

    def _speed(self, engine: Engine, parts: Sequence[_Part], cached: int) -> float | None:
        """None for a model that only pools; and unless it fits, as the disk then sets the pace."""
        if engine.pooling or not all(part.layout.fits for part in parts):
            return None
        for device in {device for part in parts for device in part.layout.used} - self._bandwidths.keys():
            self._bandwidths[device] = measured_bandwidth(device), "measured"
        bandwidths = {device: bandwidth for device, (bandwidth, _) in self._bandwidths.items()}
        # A CPU that is only described may not recode, and the estimate is a ceiling.
        weights, is_known = Weights(engine.file), not self._settings.is_described
        return 1 / sum(
            decode_seconds(part.layout, weights, bandwidths, cached, part.recoded if is_known else ())
            for part in parts
        )

    def _device(self, part: _Part, device: str, is_timed: bool) -> dict[str, Any]:
        layout, recording, share = part.layout, part.placer.recording, part.layout.shares[device]
        bandwidth, source = self._bandwidths[device] if is_timed and share.segments else (None, None)
        return {
            "name": device,
            "weight_bytes": share.footprint.weight_bytes,
            "kv_cache_bytes": share.footprint.kv_cache_bytes,
            "state_bytes": share.footprint.state_bytes,
            "work_bytes": share.footprint.work_bytes,
            "capacity_bytes": share.memory.capacity,
            "mapped_bytes": share.footprint.mapped_bytes,
            "recoded_bytes": sum(part.recoded.values()) if device == CPU else 0,
            "expert_cache_bytes": cache_bytes(part.placer, layout, device),
            "streamed_bytes": round(streamed_bytes(layout, part.placer.weights).get(device, 0)),
            "layers": layers_on(layout, device),
            "expert_layers": expert_layers_on(layout, recording, device),
            "holds": contents_text(layout, recording, device),
            "bandwidth_bytes_per_s": bandwidth,
            "bandwidth_source": source,
        }


def _keeps_values(engine: Engine) -> bool:
    return any(node.cache and node.cache.value_size for node in engine.recording.nodes)
