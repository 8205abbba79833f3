"""What adapters do to a model's tensors, under GGUF's names and in its order of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import FormatError, NumericError, UnsupportedError
from quantkit.format import GGUFFile, Tensor

Floats = NDArray[np.float32]
EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"

# Converters differ in whether they store these one under another, so a model and its adapter may too.
_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class Update:
    """Adds `scale * left @ right` to a matrix, or to each of a stack. The factors are read when needed."""

    name: str
    shape: tuple[int, ...]
    rank: int
    left: Callable[[], Floats]
    right: Callable[[], Floats]
    scale: float
    origin: Path

    def with_rows(self, name: str, count: int, change: Callable[[Floats], Floats]) -> "Update":
        shape = (*self.shape[:-2], count, self.shape[-1])
        return replace(self, name=name, shape=shape, left=lambda: change(self.left()))


@dataclass
class Changes:
    updates: list[Update] = field(default_factory=list)
    whole: list[tuple[Tensor, Path]] = field(default_factory=list)
    """Tensors that take the place of the model's, each with its adapter."""


def joined_left(updates: Sequence[Update]) -> Floats:
    """Several updates of a matrix are one, of their ranks' sum."""
    return np.concatenate([np.float32(one.scale) * _finite(one, one.left()) for one in updates], axis=-1)


def joined_right(updates: Sequence[Update]) -> Floats:
    return np.concatenate([_finite(one, one.right()) for one in updates], axis=-2)


def _finite(update: Update, factor: Floats) -> Floats:
    if not np.isfinite(factor).all():
        raise NumericError(f"{update.origin} has NaN or infinity for {update.name}. Save the adapter again.")
    return factor


def fitted(update: Update, model: GGUFFile) -> Iterator[Update]:
    """For the tensors that this file has, and checked against them."""
    for one in _rearranged(update, model):
        require_shape(one.origin, one.name, one.shape, model)
        yield one


def require_shape(origin: Path, name: str, shape: tuple[int, ...], model: GGUFFile) -> None:
    if (tensor := _target(name, model)) is None:
        raise misfit(origin, model, f"it changes {name[:100]}, which the model lacks")
    if tensor.shape != shape and (1, *tensor.shape) != shape and tensor.shape != (1, *shape):
        raise misfit(origin, model, f"its {name} is {list(shape)}, and the model's is {list(tensor.shape)}")


def _target(name: str, model: GGUFFile) -> Tensor | None:
    return model.tensors.get(name) or (model.tensors.get(EMBEDDING) if name == OUTPUT else None)


def _rearranged(update: Update, model: GGUFFile) -> list[Update]:
    if _target(update.name, model):
        return [update]
    block, _, role = update.name.removesuffix(".weight").rpartition(".")
    for fused, roles in _FUSED.items():
        whole, *parts = (model.tensors.get(f"{block}.{each}.weight") for each in (fused, *roles))
        if role == fused and all(part and len(part.shape) > 1 for part in parts):
            return _split(update, [part for part in parts if part])
        if role in roles and whole and len(whole.shape) > 1:
            is_placed = role != "attn_k" or _has_one_head_size(model)
            return [_widened(update, whole, roles.index(role), len(roles)) if is_placed else update]
    return [update]


def _has_one_head_size(model: GGUFFile) -> bool:
    keys, values = (
        model.metadata.get(f"{model.architecture}.attention.{of}_length") for of in ("key", "value")
    )
    return bool(keys == values)


def _split(update: Update, parts: list[Tensor]) -> list[Update]:
    edges = np.cumsum([0, *(part.shape[-2] for part in parts)]).tolist()
    if edges[-1] != update.shape[-2]:
        return [update]

    def rows(first: int, stop: int) -> Callable[[Floats], Floats]:
        return lambda left: left[..., first:stop, :]

    return [
        update.with_rows(part.name, stop - first, rows(first, stop))
        for part, first, stop in zip(parts, edges, edges[1:], strict=False)
    ]


def _widened(update: Update, whole: Tensor, place: int, count: int) -> Update:
    """Only K lies between two others, and V, which follows it, has as many rows."""
    rows, total = update.shape[-2], whole.shape[-2]
    first = total - rows * (count - place) if place else 0
    if rows >= total or first < 0:
        return update
    padding = [(0, 0)] * (len(update.shape) - 2) + [(first, total - first - rows), (0, 0)]
    return update.with_rows(whole.name, total, lambda left: np.pad(left, padding))


def misfit(origin: Path, model: GGUFFile, finding: str) -> FormatError:
    return FormatError(
        f"{origin} is not an adapter for {model.path}: {finding}. Use the model that it was trained on."
    )


def needs_merging(origin: Path, feature: str, *, checkpoint: bool) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} has {feature}, which quantkit cannot apply to packed weights. Merge it into the "
        + (
            "checkpoint with `quantkit convert --lora`."
            if checkpoint
            else "model with `quantkit quantize --lora`."
        )
    )
