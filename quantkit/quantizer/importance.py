"""How much each column of each matrix matters: the mean square of the inputs that it multiplies."""

import logging
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile

_LOG = logging.getLogger("quantkit")
_BLOCK = re.compile(r"blk\.\d+\.")
_MULTIPLIED = re.compile(
    r"blk\.\d+\.((attn|ffn|ssm)_(?!.*(norm|conv|_ape|tid2eid))\w+|shortconv\.\w+_proj)\.weight"
)
# Conversions of one model differ in these: a head tied to the embedding or not, and DeepSeek's two layouts.
_OPTIONAL = re.compile(r"(output|token_embd|blk\.\d+\.attn_(kv|k|v)_b)\.weight")


@dataclass(frozen=True)
class Entry:
    """As llama.cpp keeps it: a row for each expert, or else one row, with any heads end to end."""

    sums: NDArray[np.float32]
    """[len(counts), values]: the squares of the inputs, summed."""
    counts: NDArray[np.float64]
    """How many inputs each row sums."""

    def resized(self, matrices: int, columns: int) -> "Entry":
        """For another tensor of the same input. Experts' inputs, taken together, are those of all tokens."""
        if self.sums.size == matrices * columns:
            return self
        rows = self.sums.reshape(-1, columns)
        count = self.counts.mean() * len(rows)
        return Entry(np.tile(rows.sum(axis=0), (matrices, 1)), np.full(matrices, count))


@dataclass(frozen=True)
class Importance:
    """`importance_files` reads and writes one, and `calibration` measures one."""

    source: str
    """Its file, or the text that it has just been measured on."""
    entries: Mapping[str, Entry]
    datasets: tuple[str, ...] = ()
    chunk_count: int = 0
    chunk_size: int = 0

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def weights(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float32] | None:
        """[matrices, columns] for a tensor [..., rows, columns] that passed `check`; None without an entry.

        Matrices are its experts or heads, or it is one itself. Those that saw no input get ones.
        """
        if (entry := self.entries.get(name)) is None:
            return None
        counts = entry.counts.astype(np.float32)[:, None]
        means = np.divide(entry.sums, counts, out=np.zeros_like(entry.sums), where=counts > 0)
        means = means.reshape(-1, shape[-1])
        means[~means.any(axis=1)] = 1
        return means

    def completed(self, header: GGUFFile) -> "Importance":
        """A matrix without an entry takes that of another with its input, fused or not."""
        from quantkit.quantizer.shared_inputs import family_of, inputs_of

        shapes = {name: tensor.shape for name, tensor in header.tensors.items()}
        lacking = [n for n, shape in shapes.items() if n not in self and len(shape) > 1 and _is_multiplied(n)]
        if not (lacking or any(map(family_of, self.entries.keys() - shapes.keys()))):
            return self
        inputs, entries = inputs_of(header), dict(self.entries)
        members = {family_of(name): name for name in sorted(inputs) if family_of(name)}
        lenders: dict[Hashable, list[Entry]] = {}
        for name, entry in self.entries.items():
            member = name if name in shapes else members.get(family_of(name), "")
            if member in inputs and _has_rows_of(entry, shapes[member][-1], name):
                lenders.setdefault(inputs[member], []).append(entry)
                if name not in shapes:  # another conversion of the model fuses or splits it
                    del entries[name]
        for name in lacking:
            if name in inputs and (offered := lenders.get(inputs[name])):
                matrices, columns = math.prod(shapes[name][:-2]), shapes[name][-1]
                alike = (entry for entry in offered if entry.sums.size == matrices * columns)
                entries[name] = next(alike, offered[0]).resized(matrices, columns)
        return replace(self, entries=entries)

    def check(self, model: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse another model's, and warn of gaps. `shapes` has all the tensors of `model`, a name."""
        drafting = {_block_of(name) for name in shapes if ".nextn." in name}  # these blocks never run
        wanted = [
            name
            for name, shape in shapes.items()
            if len(shape) > 1 and _MULTIPLIED.fullmatch(name) and _block_of(name) not in drafting
        ]
        if fault := self._mismatch(shapes, wanted):
            raise ArgumentError(
                f"{self.source} was measured on another model than {model}: {fault}. "
                "Make one for this model with `quantkit imatrix`."
            )
        if missing := [name for name in wanted if name not in self]:
            _LOG.warning(
                "%s lacks %d tensor(s), such as %s, so theirs is estimated or left out. "
                "`quantkit imatrix` measures them all.",
                *(self.source, len(missing), missing[0]),
            )
        self.warn_of_unreached(shapes)

    def _mismatch(self, shapes: Mapping[str, tuple[int, ...]], wanted: list[str]) -> str | None:
        for name, entry in self.entries.items():
            if name not in shapes:
                if _OPTIONAL.fullmatch(name):
                    continue
                return f"it has {name[:80]}, which the model lacks"
            matrices, columns = math.prod(shapes[name][:-2]), math.prod(shapes[name][-1:])
            if entry.sums.size != matrices * columns or len(entry.counts) not in (1, matrices):
                found = " x ".join(f"{size:,}" for size in entry.sums.shape)
                return f"it has {found} values for {name}, which needs {matrices:,} x {columns:,}"
        measured = {_block_of(name) for name in self.entries}
        if absent := [name for name in wanted if _block_of(name) not in measured]:
            return f"it has nothing for {_block_of(absent[0])}*"
        return None if self.entries.keys() & shapes.keys() else "they have no tensor in common"

    def warn_of_unreached(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        unreached: dict[tuple[str, int], None] = {}
        for name, entry in self.entries.items():
            if len(shapes.get(name, ())) < 3:
                continue
            if len(entry.counts) > 1:
                is_unreached = entry.counts == 0
            else:  # the older format has no counts, and stores ones or zeros for such experts
                means = self.weights(name, shapes[name])
                assert means is not None
                is_unreached = np.equal(means, 1).all(axis=1)
            unreached |= dict.fromkeys((_block_of(name), int(e)) for e in np.flatnonzero(is_unreached))
        warn_of_unreached(list(unreached))


def warn_of_unreached(experts: Sequence[tuple[str, int]]) -> None:
    """Each is given by the name of its block and its number."""
    if experts:
        block, expert = experts[0]
        _LOG.warning(
            "The calibration text never reached %d expert(s) in %d layer(s), such as expert %d of %s. "
            "They get a neutral weight. A longer or more varied text may reach them.",
            *(len(experts), len({block for block, _ in experts}), expert, block.rstrip(".")),
        )


def _is_multiplied(name: str) -> bool:
    return "blk." in name and name.endswith(".weight") and not re.search("norm|conv1d|ffn_gate_inp", name)


def _has_rows_of(entry: Entry, columns: int, name: str) -> bool:
    """The older format lays experts end to end."""
    values = entry.sums.shape[1]
    return values == columns or ("exps" in name and columns > 0 and values % columns == 0)


def _block_of(name: str) -> str:
    return match[0] if (match := _BLOCK.match(name)) else ""
