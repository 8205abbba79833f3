"""Finds the files of a model that is split as NAME-00001-of-00003.gguf and so on."""

import re
from collections import Counter
from pathlib import Path

from quantkit.errors import ArgumentError, FormatError, StorageError
from quantkit.format.sidecars import models_among

SPLIT_NUMBER, SPLIT_COUNT, SPLIT_TENSORS = SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I | re.S)


def model_in_folder(folder: Path) -> Path:
    """A file of the one model in `folder`."""
    models: dict[object, Path] = {}
    spellings: Counter[str] = Counter()  # letter case tells models apart only where nothing else does
    # macOS leaves a "._" twin beside each file it copies.
    files = [path for path in _gguf_files(folder) if not path.name.startswith(".")]
    kept = set(models_among(path.name for path in files))
    for path in files:
        if path.name in kept:
            name = path.name.lower()
            spellings[name] += 1
            match = _SHARD_NAME.fullmatch(name)
            models.setdefault((match.group("stem", "count") if match else name, spellings[name]), path)
    found = list(models.values())
    if files and not found:
        raise StorageError(
            f"{folder} has no model: {files[0].name} is a projector, a draft head or an importance file. "
            "Give the model's path, or that file's own."
        )
    if not found:
        raise StorageError(f"{folder} has no .gguf file. Give a GGUF file or the folder that holds it.")
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:4]) + (", ..." if len(found) > 4 else "")
        raise ArgumentError(f"{folder} holds {len(found)} GGUF models ({names}). Give the path of one.")
    return found[0]


def shard_paths(path: Path, count: int) -> list[Path]:
    """All `count` shards of the model that `path` belongs to, in order."""
    match = _SHARD_NAME.fullmatch(path.name)
    if not match or int(match["count"]) != count or not 1 <= int(match["number"]) <= count:
        raise FormatError(
            f"{path} is one of {count} shards, but its name does not lead to the others. Put them in one "
            f"folder under their original names, like NAME-00001-of-{count:05}.gguf."
        )
    # Links are not resolved: in the Hugging Face cache, only the links have these names.
    by_lower_name = {other.name.lower(): other for other in _gguf_files(path.parent)}
    paths, missing = [], []
    for number in range(1, count + 1):
        shard = path.with_name(f"{match['stem']}-{number:05}-of-{count:05}{match['suffix']}")
        paths.append(shard if shard.exists() else by_lower_name.get(shard.name.lower(), shard))
        if not paths[-1].exists():
            missing.append(shard)
    if missing:
        names = ", ".join(shard.name for shard in missing[:3]) + (", ..." if len(missing) > 3 else "")
        raise StorageError(
            f"{path} is part of a model with {len(missing)} of its {count} shards missing: {names}. "
            "Download what is missing into the same folder."
        )
    return paths


def _gguf_files(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.suffix.lower() == ".gguf" and not p.is_dir())
    except OSError as error:
        raise StorageError(f"Cannot list {folder}: {error.strerror or error}. Check the path.") from error
