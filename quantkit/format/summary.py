"""A model's totals, and its description as plain data that any JSON parser accepts."""

import math
from dataclasses import dataclass
from typing import Any

from quantkit.format.reader import GGUFFile
from quantkit.format.scan import Scan
from quantkit.format.values import spell_stray_bytes


@dataclass
class Totals:
    tensors: int = 0
    parameters: int = 0
    nbytes: int = 0

    @property
    def bits_per_weight(self) -> float | None:
        return 8 * self.nbytes / self.parameters if self.parameters else None


def totals(file: GGUFFile) -> tuple[Totals, dict[str, Totals]]:
    """For the whole model, and for each type with the largest first."""
    whole = Totals()
    by_type: dict[str, Totals] = {}
    for tensor in file.tensors.values():
        for group in (whole, by_type.setdefault(tensor.type, Totals())):
            group.tensors += 1
            group.parameters += tensor.size
            group.nbytes += tensor.nbytes
    return whole, dict(sorted(by_type.items(), key=lambda item: -item[1].nbytes))


def unreadable_types(file: GGUFFile) -> dict[str, str]:
    """For each type whose values cannot be read: one of its tensors, the reason and the remedy."""
    reasons: dict[str, str] = {}
    for tensor in file.tensors.values():
        if tensor.refusal:
            reasons.setdefault(tensor.type, f"tensor {tensor.name!r} {tensor.refusal}")
    return reasons


def summarize(file: GGUFFile, scan: Scan | None = None) -> dict[str, Any]:
    whole, by_type = totals(file)
    summary = {
        "architecture": _for_json(file.architecture),
        "parameters": whole.parameters,
        "tensor_bytes": whole.nbytes,
        "bits_per_weight": whole.bits_per_weight,
        "types": {name: {"tensors": group.tensors, "bytes": group.nbytes} for name, group in by_type.items()},
        "unreadable_types": unreadable_types(file),
        "files": [_for_json(str(shard)) for shard in file.shards],
        "metadata": {_for_json(key): _for_json(value) for key, value in file.metadata.items()},
        "tensors": [
            {
                "name": _for_json(name),
                "type": tensor.type,
                "shape": list(tensor.shape),
                "bytes": tensor.nbytes,
            }
            for name, tensor in file.tensors.items()
        ],
    }
    if scan:
        summary["check"] = {
            "non_finite": [{"name": _for_json(f.name), "nan": f.nan, "inf": f.inf} for f in scan.non_finite],
            "unchecked": _for_json(scan.unchecked),
        }
    return summary


def _for_json(value: Any) -> Any:
    """Spell out as strings what JSON cannot hold: NaN, infinity and bytes that are not UTF-8."""
    if isinstance(value, str):
        return spell_stray_bytes(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, list) and not _is_json_already(value):
        return [_for_json(item) for item in value]
    return value


def _is_json_already(items: list[Any]) -> bool:
    """Spares a vocabulary one call for each token. The items of an array all have one type."""
    if not items or isinstance(items[0], int):
        return True
    if isinstance(items[0], str):
        text = "".join(items)
        return spell_stray_bytes(text) == text
    return isinstance(items[0], float) and math.isfinite(sum(items))
