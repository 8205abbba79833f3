"""Tells by their names which of the mmproj files in a folder or a repository go with a model."""

import re
from collections.abc import Iterable

from quantkit.format.sidecars import models_among

# Projectors lose much by quantizing, and F16 runs on every device.
_BEST_FIRST = ("f16", "fp16", "bf16", "f32", "fp32", "q8_0")
_NOT_THE_NAME = re.compile(
    r"(?<![a-z0-9])(?:mmproj|model|gguf|ud|i1|imatrix|\d{5}-of-\d{5}|[it]?q\d\w*|b?fp?16|fp?32|(?:mx|nv)fp4\w*"
    r"|\d+(?:\.\d+)?(?:bpw|[kmgt]i?b)|auto|f8_e4m3)"  # the other labels of `quantize`
    r"(?![a-z0-9])"
)


def name_for(model: str) -> str:
    """That of the projector to write beside a model."""
    return f"mmproj-{model}"


def projectors_for(model: str | None, names: Iterable[str]) -> list[str]:
    """The best first. `model` is one of `names`, or None for a repository, whose models are all one.

    A projector goes with the model that it is named for. Any other counts only where all the models are one,
    in several types: a tuning of the same shape has other weights.
    """
    files = [name for name in names if name.lower().endswith(".gguf") and not _file(name).startswith(".")]
    projectors = sorted((name for name in files if "mmproj" in _file(name)), key=_rank)
    if model and (named := [name for name in projectors if _stem(name) == _stem(model)]):
        return sorted(named, key=lambda name: name != name_for(model))
    is_one_model = model is None or len(set(map(_stem, models_among(files)))) == 1
    return projectors if is_one_model and len(set(map(_stem, projectors)) - {""}) < 2 else []


def _file(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _stem(name: str) -> str:
    return re.sub("[^a-z0-9]", "", _NOT_THE_NAME.sub("", _file(name)))


def _rank(name: str) -> tuple[int, str]:
    words = re.split(r"[.-]|_(?!0)", _file(name))
    return next((rank for rank, word in enumerate(_BEST_FIRST) if word in words), len(_BEST_FIRST)), name
