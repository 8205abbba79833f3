"""Looks for NaN and infinity in a model's values, a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from quantkit.errors import NumericError, UnsupportedError
from quantkit.format.reader import GGUFFile
from quantkit.format.tensor import pieces
from quantkit.reference.decode import decode


@dataclass
class Finding:
    name: str
    nan: int = 0
    inf: int = 0


@dataclass
class Scan:
    non_finite: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Tensors of types that cannot be decoded."""


def scan(file: GGUFFile, progress: Callable[[int, int], None]) -> Scan:
    result = Scan(unchecked=[name for name, tensor in file.tensors.items() if tensor.refusal])
    readable = [tensor for tensor in file.tensors.values() if not tensor.refusal]
    done, total = 0, sum(tensor.nbytes for tensor in readable)
    for tensor in readable:
        finding = Finding(tensor.name)
        for piece in pieces(tensor):
            # As float32, a large but finite F64 would look infinite.
            values = piece.view("<f8") if tensor.type == "F64" else decode(piece, tensor.ggml_type)
            if not np.isfinite(values).all():
                finding.nan += int(np.isnan(values).sum())
                finding.inf += int(np.isinf(values).sum())
            done += piece.nbytes
            progress(done, total)
        if finding.nan or finding.inf:
            result.non_finite.append(finding)
    return result


def scan_report(file: GGUFFile, result: Scan) -> list[str]:
    checked = len(file.tensors) - len(result.unchecked)
    found = f"{len(result.non_finite):,} with" if result.non_finite else "no"
    return [
        f"Checked {checked:,} of {len(file.tensors):,} tensors: {found} NaN or Inf.",
        *(f"{bad.name!r}: {bad.nan:,} NaN, {bad.inf:,} Inf" for bad in result.non_finite),
        *(f"{name!r}: not checked, as its type is {file.tensors[name].type}" for name in result.unchecked),
    ]


def require_clean(file: GGUFFile, result: Scan) -> None:
    """A model passes only if every tensor was read and is finite."""
    if result.non_finite:
        first, *others = result.non_finite
        raise NumericError(
            f"{file.path} has NaN or Inf in tensor {first.name!r}"
            f"{f' and {len(others):,} more' if others else ''}. Download or quantize it again."
        )
    if result.unchecked:
        tensor = file.tensors[result.unchecked[0]]
        raise UnsupportedError(f"{file.path} was not fully checked: tensor {tensor.name!r} {tensor.refusal}")
