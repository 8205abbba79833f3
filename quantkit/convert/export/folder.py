"""Writes the checkpoint: everything is checked first, and the folder is left whole or as it was."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from quantkit.convert.export.config import config_and_layout, plain_json, unwritable
from quantkit.convert.export.model import described_model, generation_settings, refuse_left_over
from quantkit.convert.export.tensors import targets_of, tensors_used
from quantkit.convert.export.tokenizer import chat_templates, tokenizer_config, tokenizer_json
from quantkit.convert.folder import CARD, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER, TOKENIZER_CONFIG
from quantkit.convert.model_card import card_of
from quantkit.convert.weights import SINGLE_FILE
from quantkit.errors import StorageError
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.array_files import write_safetensors
from quantkit.format.decoding import Decoding
from quantkit.format.export import require_room_for
from quantkit.notices import no_notices
from quantkit.reference.types import GGMLType
from quantkit.text.tokenizer import Tokenizer

_SHARD_BYTES = 5 * 10**9
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FIRST_READER = "5.0.0"  # with no version, transformers suspects a large vocabulary of being a faulty one


@dataclass(frozen=True)
class ExportFolder:
    """Where to write, and in which type. Checked when made, which needs no model."""

    path: Path
    dtype: GGMLType
    shard_size: int | None = None

    def __post_init__(self) -> None:
        self._check_place()

    def _check_place(self) -> None:
        """Files of another model would be taken for this one's."""
        folder = self.path
        if not os.path.isdir(folder.parent):
            raise StorageError(f"Cannot write {folder}: there is no folder {folder.parent}. Create it.")
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise StorageError(f"{folder} is not a folder. Give a new or empty one for the checkpoint.")
        if os.path.isdir(folder) and (names := os.listdir(folder)):
            raise StorageError(f"{folder} is not empty: it has {min(names)}. Give a new or empty folder.")

    def check(self, headers: GGUFFile) -> None:
        """What can be refused before the weights are downloaded."""
        with no_notices():
            described_model(headers)

    def write(self, file: GGUFFile, decoding: Decoding, progress: Callable[[int, int], None]) -> str:
        """Gives the name of its class in transformers."""
        engine, decoder, described = described_model(file)
        config, layout = config_and_layout(file, described)
        targets = targets_of(file, decoder, described, layout)
        refuse_left_over(engine, tensors_used(targets))
        files = _small_files(file, config | {"dtype": _DTYPES[self.dtype.name]})
        tensors = [target.source(self.dtype, decoding) for target in targets]
        total, shards = sum(one.nbytes for one in tensors), _shards(tensors, self.shard_size or _SHARD_BYTES)
        if len(shards) > 1:
            places = {tensor.name: name for name, shard in shards.items() for tensor in shard}
            files[INDEX] = _json({"metadata": {"total_size": total}, "weight_map": places}).encode()
        self._check_place()
        require_room_for(self.path, total)
        if any(".nextn." in name for name in file.tensors):
            logging.getLogger("quantkit").info("The draft head is left out, as transformers does not run it.")

        def advance(before: int, done: int, _: int) -> None:
            progress(before + done, total)

        with _filling(self.path) as hidden:
            written = 0
            for name, shard in shards.items():
                write_safetensors(hidden / name, shard, partial(advance, written), {"format": "pt"})
                written += sum(tensor.nbytes for tensor in shard)
            for name, data in files.items():
                (hidden / name).parent.mkdir(exist_ok=True)
                (hidden / name).write_bytes(data)
        return str(config["architectures"][0])


def _small_files(file: GGUFFile, config: dict[str, Any]) -> dict[str, bytes]:
    tokenizer = Tokenizer(file)
    names = tokenizer_config(file, tokenizer, config["max_position_embeddings"])
    ids = {
        f"{role}_token_id": tokenizer.vocabulary.roles[role] if f"{role}_token" in names else None
        for role in ("bos", "eos")
    }
    generation = ids | generation_settings(file, tokenizer)
    texts = {
        # The embedding of a padding token gets no gradient, and that token is often EOS too.
        CONFIG: _json(config | ids | {"pad_token_id": None, "transformers_version": _FIRST_READER}),
        GENERATION_CONFIG: _json(plain_json({k: v for k, v in generation.items() if v is not None})),
        TOKENIZER: json.dumps(tokenizer_json(file, tokenizer), ensure_ascii=False),
        TOKENIZER_CONFIG: _json(names),
        CARD: card_of(file.metadata),
        **chat_templates(file, tokenizer),
    }
    try:
        return {name: text.encode() for name, text in texts.items() if text}
    except UnicodeEncodeError as error:
        raise unwritable(file, "a token or a chat template is not valid UTF-8") from error


def _json(values: dict[str, Any]) -> str:
    return json.dumps(values, indent=2, ensure_ascii=False) + "\n"


def _shards(tensors: Sequence[TensorSource], size: int) -> dict[str, list[TensorSource]]:
    shards: list[list[TensorSource]] = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes > room:
            shards.append([])
            room = size
        shards[-1].append(tensor)
        room -= tensor.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder inside it, whose files move up at the end. Nothing loads before config.json."""
    is_new, hidden = not folder.exists(), folder / ".partial"
    hidden.mkdir(parents=True)  # which fails for a second writer
    try:
        yield hidden
        for name in sorted(os.listdir(hidden), key=CONFIG.__eq__):
            (hidden / name).replace(folder / name)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
        if is_new:
            with suppress(OSError):  # unless it has been filled
                folder.rmdir()
