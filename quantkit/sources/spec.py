"""Tells the forms of MODEL apart, without touching the network."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from quantkit.convert.folder import CONFIG
from quantkit.errors import ArgumentError, Error, StorageError
from quantkit.files import read_text
from quantkit.sources.ollama import ollama_model

DEFAULT_QUANT = "Q8_0"
# Stands for the QUANT, when none was asked for, of a GGUF repository's one model or of an encoder.
ONLY_MODEL = "+only"
_ENCODERS = ("bert", "roberta", "xlm-roberta", "camembert", "nomic_bert")

_NAME = r"\w(?:(?!--|\.\.)[\w.-]){0,95}"
_REPO = re.compile(f"{_NAME}/{_NAME}", re.ASCII)
_QUANT = re.compile(r"\w[\w.-]{0,127}(?<!\.)", re.ASCII)
_FILE = r"\w[\w.+ -]{0,127}(?<![. ])"
_HUB_QUANT = re.compile(rf"{_FILE}(?:/{_FILE}){{0,3}}")
_REVISION = re.compile(r"\w(?:(?!\.\.|//)[\w./+-]){0,99}(?<![./])", re.ASCII)
_HUB_ADDRESS = r"hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_PAGE = re.compile(r"([^/]+/[^/]+)/(?:tree|blob|resolve|commit)/(refs/\w+/[^/]+|[^/]+)(?:/(.+))?")
_GGUF_ENDING = re.compile(r"(?:-\d{5}-of-\d{5})?\.gguf$", re.I)


@dataclass(frozen=True)
class ModelSpec:
    location: Path | str
    """A path that exists, or a repository's owner/name[@revision]."""
    quant: str | None = None


def is_repository_name(text: str) -> bool:
    return bool(_REPO.fullmatch(text))


def split_revision(repo: str) -> tuple[str, str | None]:
    name, _, revision = repo.partition("@")
    return name, revision or None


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
    if isinstance(spec, str):
        if model := _on_hub(_without_address(text)):
            return model
        if stored := ollama_model(text):
            return ModelSpec(stored.weights())
    if "://" in text:
        raise ArgumentError(
            f"{text} is a web address, but not that of a model on the Hugging Face hub. "
            "Give owner/repo[:QUANT], or download the file first."
        )
    raise StorageError(
        f"{text} does not exist: there is no such file or folder. Check the path; a model on the "
        "Hugging Face hub is written owner/repo[:QUANT]."
    )


def _without_address(text: str) -> str:
    """The address of a repository's page or file as owner/repo[@revision][:QUANT]. Other text is kept."""
    mirror = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    if not (start := re.match(_HUB_ADDRESS + (f"|{re.escape(mirror)}/" if mirror else ""), text, re.I)):
        return text
    address = urlsplit("//hub/" + text[start.end() :])
    path = unquote(address.path).strip("/")
    if re.match("(?:datasets|spaces|collections)/", path):
        return text
    file = parse_qs(address.query).get("show_file_info", [""])[0]
    if page := _PAGE.fullmatch(path):
        path, file = f"{page[1]}@{page[2]}", file or page[3] or ""
    if _GGUF_ENDING.search(file):
        return f"{path}:{_GGUF_ENDING.sub('', file)}"
    return f"{path}:{file}" if file and "." not in file else path  # a folder is named for its QUANT


def _on_hub(text: str) -> ModelSpec | None:
    """The revision may come before or after the QUANT."""
    if not (match := re.fullmatch("([^:@]+)(?:@([^:@]+))?(?::([^:@]+))?(?(2)|(?:@([^:@]+))?)", text)):
        return None
    name, revision, quant = match[1], match[2] or match[4] or "main", match[3] or "latest"
    names_a_file = not match[3] and name.lower().endswith((".gguf", ".safetensors"))
    if names_a_file or not (
        _REPO.fullmatch(name) and _REVISION.fullmatch(revision) and _HUB_QUANT.fullmatch(quant)
    ):
        return None
    # Ollama writes :latest for no QUANT.
    return ModelSpec(
        name if revision == "main" else f"{name}@{revision}", None if quant.lower() == "latest" else quant
    )
