"""The keys that tell how a file was quantized. They name no folder: a model may be shared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PureWindowsPath

from quantkit.format.values import Field, ValueType
from quantkit.quantizer.importance import Importance
from quantkit.quantizer.selection import Choice, Selection, bits_per_weight

_PREFIX = "quantize."
_IMPORTANCE = _PREFIX + "imatrix."
"""llama.cpp's."""
_OWN = ("tool", "recipe", "calibration", "effort")


@dataclass(frozen=True)
class Calibrated:
    texts: str
    effort: str
    chunk_count: int


@cache
def tool() -> str:
    from importlib.metadata import version

    return f"quantkit {version('quantkit')}"


def with_provenance(
    keys: dict[str, Field],
    selection: Selection,
    choices: Sequence[Choice],
    basis: Calibrated | Importance | None,
) -> dict[str, Field]:
    """In place of what an earlier quantizing left."""
    outdated = tuple(_PREFIX + key for key in _OWN)
    keys = {k: v for k, v in keys.items() if k not in outdated and not (basis and k.startswith(_IMPORTANCE))}
    stated: dict[str, str | int] = {"tool": tool(), "recipe": _recipe(selection, choices)}
    if isinstance(basis, Calibrated):
        stated |= {"calibration": basis.texts, "effort": basis.effort}
        stated |= {"imatrix.dataset": basis.texts, "imatrix.chunks_count": basis.chunk_count}
    elif basis:
        stated |= {
            "imatrix.file": PureWindowsPath(basis.source).name,
            "imatrix.dataset": PureWindowsPath(next(iter(basis.datasets), "")).name,
            "imatrix.entries_count": len(basis.entries),
            "imatrix.chunks_count": basis.chunk_count if 0 < basis.chunk_count < 1 << 32 else 0,
        }
    return keys | {
        _PREFIX + key: Field(ValueType.STRING if isinstance(value, str) else ValueType.UINT32, value)
        for key, value in stated.items()
        if value
    }


def _recipe(selection: Selection, choices: Sequence[Choice]) -> str:
    """A mix is described by what it is, so that a target and its saved mix give the same file."""
    if selection.mix:
        return f"mix of {bits_per_weight(choices):.2f} bits per weight"
    overrides = [f"--tensor-type {one.pattern.pattern}={one.ggml_type.name}" for one in selection.overrides]
    return " ".join([selection.recipe.name, *["--pure"] * selection.pure, *overrides])
