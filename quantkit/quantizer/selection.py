"""Gives each tensor of a model its type, from the header alone."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, Tensor
from quantkit.format.name_pattern import NamePattern
from quantkit.quantizer.mix import Mix, weight_type_named
from quantkit.quantizer.recipes import RECIPES, Recipe
from quantkit.quantizer.roles import Place, Role, places
from quantkit.quantizer.scales import F8, new_scales, takes_scale
from quantkit.reference.types import GGMLType, type_named

# For rows that a type's blocks do not divide: a type of 32-value blocks that is no coarser.
_STAND_INS = {
    name: type_named(stand_in)
    for stand_in, names in {
        "IQ4_NL": "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_XS NVFP4",
        "Q4_0": "Q1_0 Q2_0 TQ1_0 TQ2_0 Q2_K Q3_K",
        "Q5_0": "Q4_K",
        "Q5_1": "Q5_K",
        "Q8_0": "Q6_K Q8_K",
    }.items()
    for name in names.split()
}
TRAINED_IN_ITS_TYPE = ("gpt-oss", "MXFP4")
"""No other type holds those experts better, and their rows suit no smaller one."""
_ONLY_SHRUNK = ("deepseek4", "MXFP4")
"""A larger type would hold those experts no better."""
_LOG = logging.getLogger("quantkit")


@dataclass(frozen=True)
class Override:
    pattern: NamePattern
    ggml_type: GGMLType

    @classmethod
    def parse(cls, text: str) -> "Override":
        pattern, _, name = text.rpartition("=")
        if not pattern:
            raise ArgumentError(f"--tensor-type {text!r} is not REGEX=TYPE. Write it like attn_v=Q6_K.")
        ggml_type = weight_type_named(name)
        return cls(NamePattern(pattern.strip(), f"--tensor-type {pattern!r}"), ggml_type)


@dataclass(frozen=True)
class Choice:
    tensor: Tensor
    """As the source's header has it."""
    ggml_type: GGMLType
    wanted: GGMLType
    """Differs from `ggml_type` if its blocks do not divide the rows."""
    needs_importance: bool = False
    is_matrix: bool = True
    """If not, it keeps its type whatever is asked."""

    @property
    def nbytes(self) -> int:
        return self.ggml_type.row_bytes(self.tensor.size)

    @property
    def is_encoded(self) -> bool:
        return self.ggml_type != self.tensor.ggml_type

    @property
    def is_rescaled(self) -> bool:
        return self.is_encoded and self.ggml_type == F8

    @property
    def uses_importance(self) -> bool:
        return self.is_encoded and self.ggml_type.is_quantized


@dataclass(frozen=True)
class Selection:
    recipe: Recipe
    pure: bool = False
    overrides: Sequence[Override] = ()
    """The first that matches wins."""
    mix: Mix | None = None
    """Takes the place of the recipe's rules."""

    def stated_type(self, name: str) -> GGMLType | None:
        return next((one.ggml_type for one in self.overrides if one.pattern.search(name)), None)

    def file_type(self, choices: Sequence[Choice]) -> int | None:
        """The key can only name a recipe, so a mix takes one that is based on its commonest type."""
        if self.mix is None:
            return self.recipe.file_type
        values: Counter[GGMLType] = Counter()
        for choice in choices:
            values[choice.ggml_type] += choice.tensor.size
        alike = (one for common, _ in values.most_common() for one in RECIPES.values() if one.base == common)
        return next((recipe.file_type for recipe in alike), RECIPES["F32"].file_type)

    def choose(self, file: GGUFFile, has_importance: bool = False) -> list[Choice]:
        if self.mix:
            self.mix.check(file)
        found = places(file, has_importance)
        for override in self.overrides:
            if not any(map(override.pattern.search, found)):
                raise ArgumentError(
                    f"--tensor-type {override.pattern.pattern!r} matches no weight matrix of {file.path} "
                    "(norms, biases and routers keep their types). --dry-run lists the tensors."
                )
        choices = [self._choice(tensor, found.get(name)) for name, tensor in file.tensors.items()]
        scales = new_scales(file, [choice.tensor for choice in choices if choice.is_rescaled])
        return choices + [self._choice(scale, None) for scale in scales]

    def _choice(self, tensor: Tensor, place: Place | None) -> Choice:
        if place is None:
            return Choice(tensor, tensor.ggml_type, tensor.ggml_type, is_matrix=False)
        base, columns = self.recipe.base, tensor.shape[-1]
        stated = self.stated_type(tensor.name) or (self.mix.types[tensor.name] if self.mix else None)
        if (place.model.architecture, tensor.type) == TRAINED_IN_ITS_TYPE:
            stated = stated or tensor.ggml_type
        wanted = stated or (base if self.pure else self.recipe.type_at(place)) or tensor.ggml_type
        if (place.model.architecture, tensor.type) == _ONLY_SHRUNK and not stated:
            wanted = min(tensor.ggml_type, wanted, key=lambda kind: kind.block_bytes / kind.block_size)
        if wanted == F8 != tensor.ggml_type and not takes_scale(tensor.name):
            if stated:
                raise ArgumentError(
                    f"F8_E4M3 needs a scale beside the matrix, and {tensor.name} cannot have one. Use Q8_0."
                )
            wanted = type_named("Q8_0")
        stand_in = _STAND_INS.get(wanted.name, wanted)
        candidates = [wanted, stand_in]
        if place.role is Role.HEAD and base and columns % base.block_size and not (stated or self.pure):
            candidates = [type_named("Q8_0")]  # the logits suffer most from coarse steps
        chosen = next((one for one in candidates if columns % one.block_size == 0), type_named("F16"))
        # Nothing is measured for an embedding, nor by default for the head.
        is_measured = place.role not in (Role.EMBEDDING, Role.HEAD) and chosen != tensor.ggml_type
        return Choice(tensor, chosen, wanted, is_measured and self.recipe.needs_importance_for(chosen))


def bits_per_weight(choices: Iterable[Choice]) -> float:
    sizes = [(choice.nbytes, choice.tensor.size) for choice in choices]
    values = sum(size for _, size in sizes)
    return 8 * sum(nbytes for nbytes, _ in sizes) / values if values else math.nan


def some_names(choices: Sequence[Choice]) -> str:
    more = f" and {len(choices) - 3:,} more" if len(choices) > 3 else ""
    return ", ".join(choice.tensor.name for choice in choices[:3]) + more


def warn_of_losses(choices: Sequence[Choice]) -> None:
    fallbacks: dict[tuple[str, int, str], list[Choice]] = {}
    for choice in choices:
        if choice.ggml_type != choice.wanted:
            cause = (choice.wanted.name, choice.tensor.shape[-1], choice.ggml_type.name)
            fallbacks.setdefault(cause, []).append(choice)
    for (wanted, columns, chosen), group in fallbacks.items():
        _LOG.warning(
            f"{wanted} blocks do not divide rows of {columns}, so these fall back to {chosen}: "
            + some_names(group)
        )
    if again := [c for c in choices if c.uses_importance and c.tensor.ggml_type.is_quantized]:
        types = ", ".join(sorted({choice.tensor.type for choice in again}))
        _LOG.warning(
            f"Requantizing from {types} adds to the error that is already there; the checkpoint or a 16-bit "
            f"file gives a better model: {some_names(again)}"
        )
    if unusual := [c for c in choices if c.is_encoded and c.ggml_type.name in ("Q8_1", "Q8_K")]:
        _LOG.warning(
            f"llama.cpp uses Q8_1 and Q8_K only for activations, and cannot run: {some_names(unusual)}"
        )
