"""Small valid inputs for coverage-guided fuzzing to start from, and the words that it splices in."""

import json
import struct

from quantkit.reference.types import TYPES_BY_NAME
from tests.format import raw

_Q, _EXPERTS = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"
_RULES = r"""version: 1
gpu-layers: all
tensor-split: [3, 1]
n-cpu-moe: 12
rules:
  - match: 'blk\.[0-9]{1,2}\.ffn_(up|down)_.*exps'
    device: cuda:1
  - &first {match: "token_\x65mbd", device: cpu}
  - *first
"""


def _dat_entry(name: str, *values: float) -> bytes:
    return struct.pack(f"<i{len(name)}sii{len(values)}f", len(name), name.encode(), 2, len(values), *values)


def _scalars() -> list[bytes]:
    sizes = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
    return [raw.string(f"{kind}") + struct.pack("<I", kind) + b"\1" * size for kind, size in sizes.items()]


SEEDS: dict[str, list[bytes]] = {
    "header": [
        raw.varied(),
        raw.pack(keys=_scalars(), version=2),
        raw.pack([raw.counting("w", 1, 2, 1)], raw.split_keys(0, 1, 1), alignment=8),
        raw.pack([raw.Raw("a", [128, 2], 42, bytes(68)), raw.Raw("b", [128], 42, bytes(34))], alignment=1),
        raw.pack([raw.Raw("old", [32], 36, bytes(8)), raw.Raw("none", [0, 4], 156, b"")], alignment=8),
        *(raw.pack([raw.blocks("w", name, 1, one.block_size)]) for name, one in TYPES_BY_NAME.items()),
    ],
    "importance": [
        struct.pack("<i", 2)
        + _dat_entry(_Q, 2, 4)
        + _dat_entry(_EXPERTS, 4, 6, 2, 2, 10, 0)
        + struct.pack("<ii4s", 7, 4, b"wiki"),
        raw.pack(
            [
                raw.floats(f"{_Q}.in_sum2", [4, 8]),
                raw.floats(f"{_Q}.counts", [4]),
                raw.floats(f"{_EXPERTS}.in_sum2", [[6, 9], [0, 0], [5, 0]]),
                raw.floats(f"{_EXPERTS}.counts", [[3], [0], [1]]),
            ],
            [
                raw.key("imatrix.datasets", raw.ARRAY, (raw.STRING, ["wiki"])),
                raw.key("imatrix.chunk_count", raw.U32, 7),
            ],
            alignment=4,
        ),
    ],
    "rules": [
        _RULES.encode(),
        "cpu-moe: yes\ntensor-split: 3/1".encode("utf-16"),
        rb'rules: [{match: "(?a)\U00000061\\w{2}", device: cpu}]',
        rb"gpu-layers: 1 #exps=CPU,blk\.\d{1,2}=CUDA0",
    ],
    "safetensors": [
        json.dumps(
            {
                "__metadata__": {"format": "pt"},
                "a": {"dtype": "F32", "shape": [2, 4], "data_offsets": [0, 32]},
                "b": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [32, 48]},
            }
        ).encode()
    ],
}

_EDGES = [
    struct.pack("<Q", number) for number in (0, 1 << 31, (1 << 32) - 1, 1 << 48, 1 << 63, (1 << 64) - 1)
]
_FLOATS = [bytes.fromhex(word) for word in ("0000807f", "0100807f", "ffff7f7f", "01000000", "00000080")]
WORDS: dict[str, list[bytes]] = {
    "header": [*_EDGES, *_FLOATS, bytes(range(8))],
    "importance": [*_EDGES, *_FLOATS, raw.string("imatrix.chunk_size"), b"output.weight"],
    "rules": rb"%YAML %TAG --- !!str !<a> \U \uD800 FFFFFFFF >- |+".split()
    + rb"(?a) (?u) (?x) (?P<a> (?<= [[: )* .* {9999} \N{".split(),
    "safetensors": rb"true null NaN 1e999 -1 \ud800 F8_E4M3 F16 9223372036854775807".split(),
}
