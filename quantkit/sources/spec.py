"""Tells the forms of MODEL apart, without touching the network."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantkit.convert.folder import CONFIG
from quantkit.errors import ArgumentError, Error, StorageError
from quantkit.files import read_text

DEFAULT_QUANT = "Q8_0"
# Stands for the QUANT, when none was asked for, of a GGUF repository's one model or of an encoder.
ONLY_MODEL = "+only"
_ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "nomic_bert")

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


def default_quant(checkpoint: Path) -> str:
    """BERT's kind is small, and its outliers make rounding show in vectors and scores."""
    with suppress(Error, OSError, ValueError, LookupError, TypeError, RecursionError):  # conversion says why
        if (checkpoint / CONFIG).is_file() and json.loads(read_text(checkpoint / CONFIG))[
            "model_type"
        ] in _ENCODERS:
            return "F16"
    return DEFAULT_QUANT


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
