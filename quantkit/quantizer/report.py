"""What a quantization gave, or would give, for a program and for a person to read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantkit.format import open_gguf
from quantkit.format.output import described
from quantkit.format.report import readable_size, table
from quantkit.quantizer.error_sample import RelativeError
from quantkit.quantizer.quantization import Result
from quantkit.quantizer.roles import block_of
from quantkit.quantizer.selection import Choice, bits_per_weight


@dataclass(frozen=True)
class Quantized:
    """One model of `quantize_model`."""

    paths: tuple[Path, ...]
    """Its file, or its shards."""
    size: int
    bits_per_weight: float
    types: dict[str, str] = field(repr=False)
    report: tuple[str, ...] = field(repr=False)
    """The lines that the command prints."""

    @property
    def path(self) -> Path:
        return self.paths[0]


def reported(result: Result, dry_run: bool, is_mix: bool) -> Quantized:
    details = [*(_tensor_lines if dry_run else _mix_lines)(result), ""] if dry_run or is_mix else []
    last = f"{'Would write' if dry_run else 'Wrote'} {described(result.files)}"
    paths = [file.path for file in result.files]
    return _quantized(paths, result.size, result.choices, *details, *_type_lines(result), "", last)


def found_written(paths: Sequence[Path]) -> Quantized:
    with open_gguf(paths[0]) as file:
        choices = [Choice(tensor, tensor.ggml_type, tensor.ggml_type) for tensor in file.tensors.values()]
    size = sum(path.stat().st_size for path in paths)
    return _quantized(
        paths, size, choices, f"Kept {paths[0]}, which was finished before: {readable_size(size)}"
    )


def _quantized(paths: Sequence[Path], size: int, choices: Sequence[Choice], *report: str) -> Quantized:
    types = {choice.tensor.name: choice.ggml_type.name for choice in choices}
    return Quantized(tuple(paths), size, bits_per_weight(choices), types, report)


def _tensor_lines(result: Result) -> Iterator[str]:
    rows = [
        (
            choice.tensor.name,
            str(list(choice.tensor.shape)),
            choice.ggml_type.name,
            readable_size(choice.nbytes),
            "" if choice.wanted == choice.ggml_type else f"in place of {choice.wanted.name}",
        )
        for choice in result.choices
    ]
    return table("<<<><", [("Tensor", "Shape", "Type", "Size", ""), *rows])


def _mix_lines(result: Result) -> Iterator[str]:
    """A row for each block and a column for each of its matrices. The other matrices follow."""
    types = {c.tensor.name: c.ggml_type.name for c in result.choices if c.is_matrix}
    blocks: dict[int, dict[str, str]] = {}
    for name, type_name in types.items():
        if (block := block_of(name)) >= 0:
            blocks.setdefault(block, {})[name.split(".", 2)[2].removesuffix(".weight")] = type_name
    roles = list(dict.fromkeys(role for row in blocks.values() for role in row))
    rows = [[str(block), *(blocks[block].get(role, "") for role in roles)] for block in sorted(blocks)]
    yield from table(">" + "<" * len(roles), [["Block", *roles], *rows])
    yield from (f"{name}: {type_name}" for name, type_name in types.items() if block_of(name) < 0)


def _type_lines(result: Result) -> Iterator[str]:
    by_type: dict[str, list[Choice]] = {}
    for choice in result.choices:
        by_type.setdefault(choice.ggml_type.name, []).append(choice)
    groups = sorted(by_type.items(), key=lambda item: -sum(choice.nbytes for choice in item[1]))
    rows = [_row(name, group, result.errors) for name, group in [*groups, ("All", result.choices)]]
    shown = [heading for heading in rows[-1] if any(row[heading] not in ("-", "0") for row in rows)]
    return table(
        "<" + ">" * (len(shown) - 1), [shown, *([row[heading] for heading in shown] for row in rows)]
    )


def _row(name: str, choices: Sequence[Choice], errors: dict[str, RelativeError]) -> dict[str, str]:
    found = [(choice.tensor.size, errors[choice.tensor.name]) for choice in choices] if errors else []
    bits = bits_per_weight(choices)
    return {
        "Type": name,
        "Tensors": f"{len(choices):,}",
        "Fallbacks": f"{sum(choice.wanted != choice.ggml_type for choice in choices):,}",
        "Size": readable_size(sum(choice.nbytes for choice in choices)),
        "Bits per weight": "-" if math.isnan(bits) else f"{bits:.2f}",
        "Error": _root_mean([(size, error.plain) for size, error in found]),
        "Weighted error": _root_mean([(size, e.weighted) for size, e in found if e.weighted is not None]),
    }


def _root_mean(errors: Sequence[tuple[int, float]]) -> str:
    """Each tensor counts by its number of values, whatever their magnitude."""
    values = sum(size for size, _ in errors)
    return f"{math.sqrt(sum(size * error for size, error in errors) / values):.2%}" if values else "-"
