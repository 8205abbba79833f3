"""What a model's header says, as lines for a person to read."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantkit.format.reader import GGUFFile
from quantkit.format.summary import Totals, totals, unreadable_types
from quantkit.format.values import Array, ValueType, spell_stray_bytes

_SHOWN_CHARACTERS = 72
_WIDEST_COLUMN = 64  # one long name should not push every other row across the screen


def report(file: GGUFFile, *, with_tensors: bool) -> Iterator[str]:
    whole, by_type = totals(file)
    shards = f" ({len(file.shards)} shards)" if len(file.shards) > 1 else ""
    yield from table(
        "<<",
        [
            ("File", f"{file.path}{shards}"),
            ("Architecture", file.architecture or "not stated"),
            ("Parameters", f"{whole.parameters:,}"),
            ("Tensors", f"{whole.tensors:,} in {whole.nbytes:,} bytes ({readable_size(whole.nbytes)})"),
            ("Bits per weight", _bits(whole)),
        ],
    )
    if by_type:
        yield ""
        yield from _type_table(by_type, whole)
    for reason in unreadable_types(file).values():
        yield f"Cannot decode: {reason}"
    if fields := file.metadata.fields:
        yield ""
        values = [(key, shown(field.value, field.type)) for key, field in fields.items()]
        yield from table("<<", [("Key", "Value"), *values])
    if with_tensors:
        yield ""
        rows = [(t.name, t.type, str(list(t.shape)), f"{t.nbytes:,}") for t in file.tensors.values()]
        yield from table("<<<>", [("Tensor", "Type", "Shape", "Bytes"), *rows])


def readable_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 10) // 10, 4)
    return f"{nbytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB"


def _type_table(by_type: dict[str, Totals], whole: Totals) -> Iterator[str]:
    rows = [("Type", "Tensors", "Parameters", "Bytes", "Share", "Bits per weight")]
    for name, group in by_type.items():
        counts = (f"{group.tensors:,}", f"{group.parameters:,}", f"{group.nbytes:,}")
        rows.append((name, *counts, f"{group.nbytes / max(whole.nbytes, 1):.1%}", _bits(group)))
    return table("<>>>>>", rows)


def _bits(group: Totals) -> str:
    return "-" if group.bits_per_weight is None else f"{group.bits_per_weight:.2f}"


def shown(value: object, value_type: ValueType) -> str:
    if isinstance(value, Array):
        return _shown_array(value)
    if isinstance(value, str):
        rest = f"... ({len(value):,} characters)" if len(value) > _SHOWN_CHARACTERS else ""
        return f'"{value[:_SHOWN_CHARACTERS]}"{rest}'
    if isinstance(value, float) and value_type is ValueType.FLOAT32:
        return str(np.float32(value))  # 1e-05, not 9.999999747378752e-06
    return str(value).lower()


def _shown_array(array: Array) -> str:
    items: list[str] = []
    for item in array.stored if isinstance(array.stored, list) else array.first(_SHOWN_CHARACTERS):
        if len(", ".join(items)) > _SHOWN_CHARACTERS - 20:
            return f"[{', '.join(items)}, ...] ({array.length:,} items)"
        items.append(shown(item, array.item_type))
    return f"[{', '.join(items)}]"


def table(alignments: str, rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True))
        yield spell_stray_bytes("  ".join(cells).rstrip(" "))
