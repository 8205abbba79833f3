"""What may draft tokens, and how many."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from quantkit.checks import check_number
from quantkit.errors import ArgumentError
from quantkit.runtime.options.rules import parse_gpu_layers

MOST_DRAFTED = 15
"""With the token before them, they fill a step of 16 rows."""
HEAD, MODEL, LOOKUP = "draft-mtp", "draft-simple", "ngram-simple"
_ALIASES = {"mtp": HEAD, "draft": MODEL} | dict.fromkeys(
    ("ngram", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"), LOOKUP
)
_LACKING = ("draft-eagle3", "draft-dflash", "draft-dflash2", "draft-dspark", "draft-lilicorr")


@dataclass(frozen=True)
class Drafting:
    model: str | os.PathLike[str] | None = None
    """A draft model, or a file with the model's draft head."""
    types: str | Sequence[str] | None = None
    """llama.cpp's --spec-type. By default, all that are at hand."""
    most: int | None = None
    least: int = 0
    least_probability: float = 0.0
    gpu_layers: int | str | None = None
    loads_head: bool = True
    """Not in a pipeline, nor in an engine that may never generate."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | None):
            raise ArgumentError(f"draft is {self.model!r:.60}. Give a model's path or name.")
        if self.most is not None:
            check_number("draft-max", self.most, 0, whole=True)
        check_number("draft-min", self.least, 0, whole=True)
        check_number("draft-p-min", self.least_probability, 0, 1)
        if self.gpu_layers is not None:
            parse_gpu_layers(self.gpu_layers)
        if self.named == frozenset([MODEL]) and self.model is None:
            raise ArgumentError(f"--spec-type {MODEL} needs a draft model. Give one with -md.")

    @cached_property
    def named(self) -> frozenset[str] | None:
        """None if the choice is ours."""
        types = self.types.split(",") if isinstance(self.types, str) else self.types
        if not isinstance(types, list | tuple | None):
            raise ArgumentError(f"spec_type is {types!r:.60}. Give names, such as {HEAD} or none.")
        names = {_ALIASES.get(name := str(each).strip().lower(), name) for each in types or ["auto"]}
        if strays := names - {"auto", "none", HEAD, MODEL, LOOKUP, *_LACKING}:
            raise ArgumentError(
                f"There is no --spec-type {min(strays)!r}. Use auto, none, {HEAD}, {MODEL} or {LOOKUP}."
            )
        if lacking := names.intersection(_LACKING):
            logging.getLogger("quantkit").warning("quantkit has no %s, and drafts without it.", min(lacking))
        return None if "auto" in names or names == lacking else frozenset(names - lacking - {"none"})

    @property
    def is_off(self) -> bool:
        return self.most == 0 or self.named == frozenset()

    def allows(self, kind: str) -> bool:
        is_named = self.named is None or kind in self.named
        return is_named and not self.is_off and (self.loads_head or kind != HEAD)

    @property
    def is_asked_for(self) -> bool:
        return bool(self.model or self.named or self.most)
