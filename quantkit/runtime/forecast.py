"""What `quantkit plan` reports, as the JSON that docs/placement.md describes."""

from collections.abc import Mapping
from typing import Any

from quantkit.errors import ArgumentError, Error
from quantkit.format import GGUFFile
from quantkit.runtime.engine import Engine
from quantkit.runtime.hardware import gpus_for, measured_bandwidth
from quantkit.runtime.layout import Layout
from quantkit.runtime.notices import each_notice_once
from quantkit.runtime.rules import CPU
from quantkit.runtime.settings import Settings
from quantkit.runtime.step import PAGE
from quantkit.runtime.traffic import decode_speed
from quantkit.runtime.weights import Weights
from quantkit.runtime.wording import contents_text, expert_layers_on, layers_on

_USUAL_RAM_BANDWIDTH, _USUAL_VRAM_BANDWIDTH = 60e9, 500e9


class Forecaster:
    def __init__(self, settings: Settings, ram_bandwidth: float | None, vram_bandwidth: float | None) -> None:
        self._settings, self._gpus = settings, list(gpus_for(settings))
        if vram_bandwidth and not self._gpus:
            raise ArgumentError("--vram-bandwidth has no GPU to apply to. Add --vram, or leave it out.")
        self._bandwidths: dict[str, tuple[float, str]] = {}
        kinds = [(CPU, ram_bandwidth, _USUAL_RAM_BANDWIDTH if settings.ram else None)]
        kinds += [
            (gpu.device, vram_bandwidth, _USUAL_VRAM_BANDWIDTH if settings.vram else None)
            for gpu in self._gpus
        ]
        for device, given, usual in kinds:
            if bandwidth := given or usual:
                self._bandwidths[device] = bandwidth, "given" if given else "assumed"

    def report(self, name: str, file: GGUFFile) -> dict[str, Any]:
        engine = Engine(file, self._settings)
        placer = engine.placer(self._gpus)
        layout = placer.place(engine.context)
        return {
            "model": name,
            "architecture": file.architecture,
            **self._verdict(engine, layout),
            "context": engine.context,
            "trained_context": engine.trained_context,
            "max_context": placer.largest_context(),
            "max_gpu_context": placer.largest_context(gpus_only=True) if self._gpus else 0,
            "kv_cache_bytes": sum(share.footprint.kv_cache_bytes for share in layout.shares.values()),
            "kv_cache_cells": layout.room.page_count * PAGE,
            "cache_type_k": layout.room.key_type,
            "cache_type_v": layout.room.value_type if _keeps_values(engine) else layout.room.key_type,
            "estimated_decode_tokens_per_s_when_full": self._speed(engine, layout, engine.context),
            "devices": [self._device(engine, layout, device) for device in layout.shares],
        }

    def compare(self, repo: str, files: Mapping[str, GGUFFile | Error]) -> dict[str, Any]:
        """The report on the largest that fits, or else on the smallest, with a verdict on each."""
        quants, errors = [], []
        with each_notice_once():
            for label, file in files.items():
                try:
                    if isinstance(file, Error):
                        raise file
                    engine = Engine(file, self._settings)
                    verdict = self._verdict(engine, engine.placer(self._gpus).place(engine.context))
                    quants.append({"name": label, **verdict})
                except Error as error:
                    errors.append({"name": label, "fits": False, "error": str(error)})
            if not quants:
                raise Error(f"No GGUF model of {repo} can be planned. {errors[0]['error']}")
            quants.sort(key=lambda quant: quant["tensor_bytes"])
            best = next((quant for quant in reversed(quants) if quant["fits"]), quants[0])["name"]
            file = files[best]
            assert isinstance(file, GGUFFile)
            return self.report(f"{repo}:{best}", file) | {"quants": quants + errors}

    def _verdict(self, engine: Engine, layout: Layout) -> dict[str, Any]:
        return {
            "fits": layout.fits,
            "tensor_bytes": sum(tensor.nbytes for tensor in engine.file.tensors.values()),
            "estimated_decode_tokens_per_s": self._speed(engine, layout, 0),
        }

    def _speed(self, engine: Engine, layout: Layout, cached: int) -> float | None:
        """None unless it fits: the disk then sets the pace."""
        if not layout.fits:
            return None
        for device in layout.used:
            if device not in self._bandwidths:
                self._bandwidths[device] = measured_bandwidth(device), "measured"
        bandwidths = {device: self._bandwidths[device][0] for device in layout.used}
        return decode_speed(layout, Weights(engine.file), bandwidths, cached)

    def _device(self, engine: Engine, layout: Layout, device: str) -> dict[str, Any]:
        share = layout.shares[device]
        is_timed = layout.fits and share.segments
        bandwidth, source = self._bandwidths[device] if is_timed else (None, None)
        return {
            "name": device,
            "weight_bytes": share.footprint.weight_bytes,
            "kv_cache_bytes": share.footprint.kv_cache_bytes,
            "work_bytes": share.footprint.work_bytes,
            "capacity_bytes": share.memory.capacity,
            "mapped_bytes": share.footprint.mapped_bytes,
            "layers": layers_on(layout, device),
            "expert_layers": expert_layers_on(layout, engine.recording, device),
            "holds": contents_text(layout, engine.recording, device),
            "bandwidth_bytes_per_s": bandwidth,
            "bandwidth_source": source,
        }


def _keeps_values(engine: Engine) -> bool:
    return any(node.cache and node.cache.value_size for node in engine.recording.nodes)
