"""Files whose matrices were rotated before they were quantized, as their `prism.hadamard.*` keys say.

Such a file holds W D H in place of W, where D flips signs and H is the normalized Walsh-Hadamard matrix of
each block of columns. Both are their own inverses, so the product takes H D x in place of x.
"""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import FormatError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph.derived import SIGNS, sign_rows
from quantkit.graph.nodes import Node, Vector

PREFIX = "prism.hadamard."
_KEYS = (
    "version block_size transform axis sign_mode sign_widths sign_values weight_names inverse_weight_names "
    "tied_output gdn_v_grouped"
)
# In these, every matrix of those kinds goes through `Ops.linear` or `Ops.experts`.
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
_ROTATABLE = re.compile(
    r"(output|blk\.\d+\.(attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps"
    r"|ssm_out))\.weight"
)
_EMBEDDING = "token_embd.weight"


@dataclass(frozen=True, eq=False, repr=False)
class Hadamard(Node):
    """The normalized Walsh-Hadamard transform of each `block` values of `x * signs`."""

    x: Node
    signs: Vector | None
    block: int
    heads: tuple[int, int] = (1, 1)
    """If x is [repeats, groups] heads, it is first transposed to [groups, repeats]."""


def keys_of(file: GGUFFile) -> list[str]:
    """Those that `Rotation` answers for."""
    return [PREFIX + key for key in _KEYS.split()] if is_rotated(file) else []


def is_rotated(file: GGUFFile) -> bool:
    return PREFIX + "version" in file.metadata


class Rotation:
    """Checks the keys. In a file without them, it changes nothing."""

    def __init__(self, file: GGUFFile) -> None:
        self._file, self.block = file, 0
        self.names: set[str] = set()
        self._signs: dict[int, NDArray[np.float32]] | None = None
        self._is_embedding_rotated, self._ssm_heads = False, (1, 1)
        self._rotated: dict[tuple[Node, tuple[int, int]], Node] = {}
        """The latest few, so that Q, K and V share one node."""
        if is_rotated(file):
            self._read_transform()
            self._read_names()

    def input(self, x: Node, *weights: str) -> Node:
        """What those matrices must multiply in place of x."""
        if self.names.isdisjoint(weights):
            return x
        if not self.names.issuperset(weights):
            raise self._unsupported(f"only one of {' and '.join(weights)} rotated")
        heads = self._ssm_heads if ".ssm_out." in weights[0] else (1, 1)
        if (x, heads) not in self._rotated:
            node = Hadamard(x.width, x, self._signs_of(x.width), self.block, heads)
            self._rotated = {**dict([*self._rotated.items()][-3:]), (x, heads): node}
        return self._rotated[x, heads]

    def embedded(self, rows: Node, weight: str) -> Node:
        if weight != _EMBEDDING or not self._is_embedding_rotated:
            return rows
        signs, turned = self._signs_of(rows.width), Hadamard(rows.width, rows, None, self.block)
        return turned * signs if signs else turned

    def of_experts(self, down: str, width: int) -> dict[str, Any]:
        """The fields of `Experts`."""
        return {"down_block": self.block, "down_signs": self._signs_of(width)} if down in self.names else {}

    def _signs_of(self, width: int) -> Vector | None:
        return None if self._signs is None else Vector(width, f"{SIGNS}{width}")

    def _read_transform(self) -> None:
        file = self._file
        if file.architecture not in _ARCHITECTURES:
            raise self._unsupported(f"rotated weights in the architecture {file.architecture}")
        self._choice("version", int, 1, 2)
        self._choice("transform", str, "normalized-sylvester-walsh-hadamard")
        self._choice("axis", str, "input-last-dimension")
        self.block = file.get(PREFIX + "block_size", int)
        if self.block < 1 or self.block & self.block - 1:
            raise self._damaged(f"block_size is {self.block}, not a power of two")
        if self._choice("sign_mode", str, "identity", "explicit") == "explicit":
            self._signs = sign_rows(file)
        if file.get(PREFIX + "gdn_v_grouped", bool, False):
            heads, groups = (
                file.get(f"{file.architecture}.ssm.{key}", int, 1)
                for key in ("time_step_rank", "group_count")
            )
            if 0 < groups < heads:  # the architecture checks them
                self._ssm_heads = heads // groups, groups

    def _read_names(self) -> None:
        file = self._file
        names = [str(name) for name in file.get(PREFIX + "weight_names", list)]
        tables = [str(name) for name in file.get(PREFIX + "inverse_weight_names", list, [])]
        strays = [name for name in names if not _ROTATABLE.fullmatch(name)]
        if strays := strays + [name for name in tables if name != _EMBEDDING]:
            raise self._unsupported(f"a rotated {strays[0][:80]}")
        if not names:
            raise self._damaged("weight_names is empty")
        for name in names + tables:
            if name not in file.tensors:
                raise self._damaged(f"weight_names has {name[:80]}, which the file lacks")
            width = (1, *file.tensors[name].shape)[-1]
            if width % self.block:
                raise self._damaged(f"block_size does not divide the {width:,} columns of {name}")
            if self._signs is not None and width not in self._signs:
                raise self._damaged(f"sign_widths lacks the {width:,} columns of {name}")
        is_tied = bool(tables) and "output.weight" not in file.tensors
        stated = file.get(PREFIX + "tied_output", bool, False), file.get(PREFIX + "version", int) == 2
        if stated != (is_tied, is_tied):
            raise self._damaged("tied_output and version 2 go with a rotated embedding that is the head too")
        self.names, self._is_embedding_rotated = {*names, *tables}, bool(tables)

    def _choice(self, key: str, kind: type, *known: object) -> object:
        value: object = self._file.get(PREFIX + key, kind)
        if value not in known:
            raise self._unsupported(f"{PREFIX}{key} = {value!r:.60}")
        return value

    def _unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._file.path} has {what}, which quantkit cannot run. Use a file without {PREFIX}* keys."
        )

    def _damaged(self, finding: str) -> FormatError:
        return FormatError(f"{self._file.path} is damaged: {PREFIX}{finding}. Download or convert it again.")
