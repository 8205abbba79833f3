"""Roomier types for IQ1 to IQ3, which hold the same weights as plain codes. This imports no compiler.

Without VBMI each point of a grid is a load of its own, and decoding reads a quarter of what memory gives.
But a type's weights take few values, so a matrix can be recoded at load to 2, 3 or 4 bits for each, which a
byte shuffle looks up. Such a matrix is only ever in tiles. `cpu/unpack/recoded.py` has the codes' layout.
"""

import numpy as np

from quantkit.reference.types import GGMLType, type_named


def _recoded(name: str, bits: int, groups: int, deltas: int = 0) -> GGMLType:
    """Each group has a scale of four bits. IQ1 also has a bit for each of its deltas."""
    sizes = {"d": 2, "qs": 256 * bits // 8, "scales": groups // 2, "deltas": deltas // 8}
    layout = np.dtype([(field, "u1", size) for field, size in sizes.items() if size])
    return GGMLType(f"{name} recoded", type_named(name).id, 256, layout)


RECODED_TYPES = {
    "IQ1_S": _recoded("IQ1_S", bits=2, groups=8, deltas=8),
    "IQ1_M": _recoded("IQ1_M", bits=2, groups=16, deltas=32),
    "IQ2_XXS": _recoded("IQ2_XXS", bits=3, groups=8),
    "IQ2_XS": _recoded("IQ2_XS", bits=3, groups=16),
    "IQ2_S": _recoded("IQ2_S", bits=3, groups=16),
    "IQ3_XXS": _recoded("IQ3_XXS", bits=4, groups=8),
    "IQ3_S": _recoded("IQ3_S", bits=4, groups=8),
}
