"""Tells the forms of MODEL apart, without touching the network."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from quantkit.errors import ArgumentError, StorageError

DEFAULT_QUANT = "Q8_0"
# Stands for the QUANT of a GGUF repository's one model, when none was asked for.
ONLY_MODEL = "+only"

_NAME = r"\w(?:(?!--|\.\.)[\w.-]){0,95}"
_REPO = re.compile(f"{_NAME}/{_NAME}", re.ASCII)
_QUANT = re.compile(r"\w[\w.-]{0,127}(?<!\.)", re.ASCII)


@dataclass(frozen=True)
class ModelSpec:
    location: Path | str
    """A path that exists, or a repository's owner/name."""
    quant: str | None = None


def is_repository_name(text: str) -> bool:
    return bool(_REPO.fullmatch(text))


def parse_spec(spec: str | os.PathLike[str]) -> ModelSpec:
    """What exists on disk wins over a repository of the same name. A path object is never a repository."""
    text = os.fspath(spec)
    if not text:
        raise ArgumentError("The model's name is empty. Give a .gguf file, a folder or owner/repo.")
    if os.path.lexists(path := os.path.expanduser(text)):
        return ModelSpec(Path(path))
    name, colon, quant = text.rpartition(":")
    if not colon or not _QUANT.fullmatch(quant):
        name, quant = text, ""
    if quant and os.path.exists(path := os.path.expanduser(name)):
        return ModelSpec(Path(path), quant)
    names_a_file = not quant and name.lower().endswith((".gguf", ".safetensors"))
    if isinstance(spec, str) and _REPO.fullmatch(name) and not names_a_file:
        return ModelSpec(name, quant or None)
    if "://" in text:
        raise ArgumentError(f"{text} is a web address. Give owner/repo[:QUANT], or download the file first.")
    raise StorageError(
        f"{text} does not exist: there is no such file or folder. Check the path; a model on the "
        "Hugging Face hub is written owner/repo[:QUANT]."
    )
