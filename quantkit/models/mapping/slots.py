"""What an architecture's checkpoint.py gives the converter."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain
from typing import Any

import numpy as np
from gguf import MODEL_TENSOR, TENSOR_NAMES, GGUFWriter
from numpy.typing import NDArray

from quantkit.models.mapping.settings import Settings

EXPERT, SHARD = "{expert}", "{shard}"


class Presence(Enum):
    """Whether a checkpoint has a tensor. Without the weights at hand, a likely one is counted."""

    REQUIRED = auto()
    LIKELY = auto()
    UNLIKELY = auto()


@dataclass(frozen=True)
class Part:
    """Some rows of each matrix in a checkpoint's tensor that holds several weights."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    first_row: int
    transposed: bool = False
    step: int = 1
    """2 where two weights take turns."""
    of_columns: bool = False
    """`first_row` and `step` count columns, as in a matrix that the checkpoint holds transposed."""


@dataclass(frozen=True)
class Slot:
    """One tensor of the GGUF file, and where a checkpoint has it."""

    shape: tuple[int, ...]
    source: str | Part | tuple[str | Part, ...]
    """A name, without `model.` or `layers.N.`; or several, of which a checkpoint uses one.

    A name with EXPERT in it stands for one tensor for each expert, to be stacked. One with SHARD stands
    for as many as there are, each with the next rows.
    """
    suffix: str = "weight"
    presence: Presence = Presence.REQUIRED
    bias: Presence | None = None
    rotary_head_size: int | None = None
    """If set, each head's rows go from two halves to the adjacent pairs that ggml rotates."""
    adjust: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None
    source_shape: tuple[int, ...] | None = None
    """The checkpoint's, if that differs."""
    rows: Sequence[range] = ()
    """If given, the rows of the checkpoint's tensor to take, in order."""
    columns: Sequence[range] = ()
    """If given, the order in which to take the values of each row."""
    module: str = ""
    """What stands between the block's prefix and `source`."""
    stored: str = "F32"
    """The quantized type in which the checkpoint has it, if that is to be kept."""
    beside: Mapping[str, "Slot"] = field(default_factory=dict)
    """Tensors with the same name but for these suffixes."""

    @property
    def sources(self) -> tuple[str | Part, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)


Slots = dict[Any, Slot]
"""By MODEL_TENSOR, or by a name like those of TENSOR_NAMES for a tensor that the gguf package lacks."""


@dataclass(frozen=True)
class TensorMap:
    block_count: int
    vocab_size: int
    outer: Slots
    block: Callable[[int], Slots]
    computed: Mapping[MODEL_TENSOR, NDArray[np.float32]] = field(default_factory=dict)
    """Tensors that come from the configuration, not from the weights. Every block gets a block's."""
    unused: tuple[str, ...] = ()
    """How the names of tensors start that take no part in generating text."""
    prefixes: Mapping[int, str] = field(default_factory=dict)
    """Of the blocks whose names do not start with `layers.N.`."""

    def slots(self) -> Iterator[tuple[str, str, Slot]]:
        """In the order of use, each with its GGUF name and the start of its name in a checkpoint."""
        for block in chain([None], range(self.block_count)):
            prefix, slots = "", self.outer
            if block is not None:
                prefix, slots = self.prefixes.get(block, f"layers.{block}."), self.block(block)
            for kind, slot in slots.items():
                stem = (kind if isinstance(kind, str) else TENSOR_NAMES[kind]).format(bid=block)
                yield f"{stem}.{slot.suffix}" if slot.suffix else stem, prefix + slot.module, slot
                for suffix, other in slot.beside.items():
                    yield f"{stem}.{suffix}", prefix + slot.module, other
                if slot.bias:
                    source = str(slot.source).removesuffix("weight") + "bias"
                    bias = replace(slot, shape=slot.shape[:1], source_shape=None, source=source)
                    yield f"{stem}.bias", prefix + slot.module, replace(bias, presence=slot.bias)


@dataclass(frozen=True)
class Family:
    """Checkpoints that convert alike."""

    classes: tuple[str, ...]
    """What config.json may name under `architectures`."""
    model_types: tuple[str, ...]
    """What stands for them where no class is named."""
    describe: Callable[[Settings, GGUFWriter], TensorMap]
    """Adds the hyperparameters of config.json to the writer's metadata, and lays out the tensors."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What the model's own code assumes for keys that config.json leaves out."""
    tokenizer_families: tuple[str, ...] = ()
    """The names that llama.cpp gives its splitting rules, where other families have the same rules."""
    ships_code: bool = False
    """Whether the publisher's checkpoints come with model code. Elsewhere, code means a changed model."""
    takes: Callable[[Settings], bool] = lambda config: True
    """For a class whose settings decide among several architectures."""
    shown_by: Callable[[Collection[str]], Mapping[str, object]] = lambda names: {}
    """Settings in which the names of the checkpoint's tensors outrank config.json."""
    constants: tuple[str, ...] = ()
    """The last parts of the names of tensors that are lists of integers, which become settings."""
