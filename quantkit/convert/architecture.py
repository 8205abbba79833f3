"""What an architecture's file gives the converter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from gguf import MODEL_ARCH, MODEL_TENSOR, GGUFWriter
from numpy.typing import NDArray

from quantkit.convert.settings import Settings


@dataclass(frozen=True)
class Slot:
    """The place of one weight, and of its bias if it may have one."""

    shape: tuple[int, ...]
    may_have_bias: bool = False
    rotary_head_size: int | None = None
    """If set, each head's rows go from two halves to the adjacent pairs that ggml rotates."""


@dataclass(frozen=True)
class Layout:
    block_count: int
    vocab_size: int
    outer: Mapping[MODEL_TENSOR, Slot]
    block: Mapping[MODEL_TENSOR, Slot]
    computed: Mapping[MODEL_TENSOR, NDArray[np.float32]] = field(default_factory=dict)
    """Tensors that come from the configuration, not from the weights."""


@dataclass(frozen=True)
class Architecture:
    id: MODEL_ARCH
    describe: Callable[[Settings, GGUFWriter], Layout]
    """Adds the hyperparameters of config.json to the writer's metadata, and lays out the tensors."""
