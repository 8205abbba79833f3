"""What a tensor's type id means, including the ids whose values quantkit cannot read."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.reference.types import TYPES_BY_ID, TYPES_BY_NAME, GGMLType


@dataclass(frozen=True)
class StoredType:
    name: str
    id: int
    blocks: GGMLType | None
    """The block layout, if it is known well enough to size the tensor."""
    refusal: str | None = None
    """Why its values cannot be read, and what to do, to follow "tensor 'name' "."""


_GET_ANOTHER = "Get the model in another type, such as Q4_K_M or Q8_0."


def _retired(name: str, type_id: int, successor: str) -> StoredType:
    return StoredType(
        f"{name} (retired id {type_id})",
        type_id,
        None,
        f"has type {name} (id {type_id}), which ggml has retired. Get the model as {successor} instead.",
    )


def _sized_only(name: str, type_id: int, block_size: int, block_bytes: int, refusal: str) -> StoredType:
    return StoredType(
        name, type_id, GGMLType(name, type_id, block_size, np.dtype(f"V{block_bytes}")), refusal
    )


_UNREADABLE = {
    4: _retired("Q4_2", 4, "Q4_0 or Q4_K_M"),
    5: _retired("Q4_3", 5, "Q4_1 or Q4_K_M"),
    31: _retired("Q4_0_4_4", 31, "Q4_0"),
    32: _retired("Q4_0_4_8", 32, "Q4_0"),
    33: _retired("Q4_0_8_8", 33, "Q4_0"),
    36: StoredType(
        "I2_S or IQ4_NL_4_4 (retired id 36)",
        36,
        None,
        "has type id 36, which ggml has retired; the file is probably BitNet I2_S. "
        "Use bitnet.cpp, or get the model as TQ2_0 or TQ1_0.",
    ),
    37: _retired("IQ4_NL_4_8", 37, "IQ4_NL"),
    38: _retired("IQ4_NL_8_8", 38, "IQ4_NL"),
}
_BY_ID = _UNREADABLE | {id_: StoredType(known.name, id_, known) for id_, known in TYPES_BY_ID.items()}

# Two layouts share one id, and only the room that a tensor takes tells them apart.
CONTESTED_ID = TYPES_BY_NAME["Q2_0"].id
Q2_0 = _BY_ID[CONTESTED_ID]
Q2_0_G128 = _sized_only(
    "Q2_0_G128 (id 42)",
    CONTESTED_ID,
    128,
    34,
    "has type id 42 stored as 128 weights in 34 bytes (Q2_0_G128), a fork's layout; quantkit reads ggml's "
    "Q2_0, with 64 weights in 18 bytes. Get the model in that layout or in another type.",
)
Q2_0_UNDECIDED = replace(
    Q2_0_G128,
    name="ambiguous (id 42)",
    blocks=None,
    refusal="has type id 42, and both of its layouts fit the file: Q2_0 (64 weights in 18 bytes) and "
    f"Q2_0_G128 (128 weights in 34 bytes), so its values are ambiguous. {_GET_ANOTHER}",
)


def stored_type(type_id: int) -> StoredType:
    return _BY_ID.get(type_id) or StoredType(
        f"unknown (id {type_id})",
        type_id,
        None,
        f"has the unknown type id {type_id}, probably from a fork such as ik_llama.cpp or a newer ggml. "
        + _GET_ANOTHER,
    )
