"""The models that one command writes, and their names."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from quantkit.checks import AUTO
from quantkit.errors import StorageError
from quantkit.quantizer.mix import MIXED
from quantkit.quantizer.recipes import find_recipe
from quantkit.quantizer.selection import Selection
from quantkit.sources.spec import parse_spec, split_revision

_UNITS = {
    f"{prefix}{suffix}": base**power
    for suffix, base in (("B", 1000), ("iB", 1024))
    for power, prefix in enumerate("KMGT", 1)
}
_SHARD = re.compile(r"-\d{5}-of-\d{5}$")


@dataclass(frozen=True)
class Goal:
    """A recipe, a mix, or one of three kinds of target."""

    selection: Selection
    size: int | None = None
    bits_per_weight: float | None = None
    fits_machine: bool = False

    @property
    def is_target(self) -> bool:
        return self.fits_machine or self.size is not None or self.bits_per_weight is not None

    @property
    def may_need_importance(self) -> bool:
        recipe = self.selection.recipe
        is_coarse = any(recipe.needs_importance_for(one.ggml_type) for one in self.selection.overrides)
        return self.is_target or recipe.needs_importance or is_coarse

    @property
    def label(self) -> str:
        if self.size is not None:
            fitting = [
                (self.size / Decimal(unit), name) for name, unit in _UNITS.items() if self.size >= unit
            ]
            return min((f"{count:f}{name}" for count, name in fitting), key=len, default=f"{self.size}B")
        if self.bits_per_weight is not None:
            return f"{self.bits_per_weight:g}bpw"
        if self.selection.recipe is MIXED:
            return AUTO if self.fits_machine else "mix"
        return self.selection.recipe.name


def labelled(path: Path, goals: Sequence[Goal], suffix: str) -> list[Path]:
    """`path` for one goal. Several get NAME-LABEL each."""
    if len(goals) == 1:
        return [path]
    has_suffix = path.suffix.lower() == suffix
    stem, suffix = (path.stem, path.suffix) if has_suffix else (path.name, suffix)
    return [path.parent / f"{stem}-{goal.label}{suffix}" for goal in goals]


def output_paths(
    source: str | os.PathLike[str], output: str | os.PathLike[str] | None, goals: Sequence[Goal]
) -> list[Path]:
    """In a folder, which for one file is written with a slash at its end, they are named for the source."""
    path = Path("model.gguf" if output is None else output).expanduser()
    has_slash = str(output).endswith(("/", os.sep))
    if has_slash and not os.path.isdir(path):
        raise StorageError(f"Cannot write into {path}: there is no such folder. Create it.")
    if has_slash or (len(goals) > 1 and os.path.isdir(path)):
        return [path / f"{_name_of(source)}-{goal.label}.gguf" for goal in goals]
    return labelled(path, goals, ".gguf")


def _name_of(source: str | os.PathLike[str]) -> str:
    """Without a closing type, such as -F16."""
    location = parse_spec(source).location
    name = Path(os.path.abspath(split_revision(location)[0] if isinstance(location, str) else location)).name
    name = _SHARD.sub("", re.sub(r"(?i)[.-]gguf$", "", name))
    front, last = re.fullmatch(r"(?s)(?:(.*)[.-])?(.*)", name).groups()  # type: ignore[union-attr]
    return front if front and (find_recipe(last) or last.upper() in ("FP16", "FP32")) else name or "model"
