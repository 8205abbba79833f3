"""Tells models from the GGUF files published beside them: projectors, draft heads and importance files."""

import re
from collections.abc import Iterable

_DRAFT = r"mtp|dflash|eagle3|dspark"
_SIDECAR = re.compile(
    rf"mmproj|^(?:{_DRAFT}|imatrix)(?![a-z0-9])|\.imatrix(?:[_-][a-z]+)?$|(?<![a-z0-9])projector(?![a-z0-9])",
    re.I,
)
_DRAFT_WORD = re.compile(rf"(?<![a-z0-9])(?:{_DRAFT})(?![a-z0-9])", re.I)
_IMPORTANCE_WORD = re.compile(r"(?<![a-z0-9])imatrix(?![a-z0-9])", re.I)
_QUANTIZED = re.compile(r"(?<![a-z0-9])(?:[IT]?Q\d|(?:MX|NV)FP4)", re.I)
_ENDING = re.compile(r"(?:-\d{5}-of-\d{5})?\.gguf$", re.I)


def models_among(names: Iterable[str], asked: str = "") -> list[str]:
    """`names` are relative paths with /, and `asked` is the part of a name that the user gave.

    `m-MTP-Q4_0` is a draft head in some repositories and a whole model in others. So it counts only where no
    name lacks such a word, or where the word was asked for.
    """
    models = [name for name in names if not _is_sidecar(_ENDING.sub("", name.rpartition("/")[2]))]
    plain = [name for name in models if not _DRAFT_WORD.search(name)]
    return plain if plain and not _DRAFT_WORD.search(asked) else models


def _is_sidecar(stem: str) -> bool:
    # m-Q4_K_M-imatrix is a model that was made with importance.
    return bool(_SIDECAR.search(stem) or (_IMPORTANCE_WORD.search(stem) and not _QUANTIZED.search(stem)))
