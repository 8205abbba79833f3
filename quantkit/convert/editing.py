"""Changes a model's metadata, and checks what can be checked. Tensor bytes are copied as they are."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, Error, TemplateError
from quantkit.files import read_text
from quantkit.format import GGUFFile, Tensor, TensorSource, refuse_impostor
from quantkit.format.header import ALIGNMENT_KEY
from quantkit.format.key_text import parse_field
from quantkit.format.report import shown
from quantkit.format.shards import SPLIT_KEYS
from quantkit.format.values import Array, Field, Metadata, ValueType
from quantkit.notices import no_notices
from quantkit.reference.types import GGMLType

TEMPLATE_KEY = "tokenizer.chat_template"
_TOKENS = "tokenizer.ggml.tokens"
_PER_TOKEN = (_TOKENS, "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_TOKEN_ID = re.compile(r"tokenizer\.ggml\.\w+_token_id")
_KEY = re.compile(r"[!-~]{1,65535}")
_COPIED_BYTES = 4 << 20
_LOG = logging.getLogger("quantkit")

Fields = dict[str, Field]


def read_template(path: Path) -> str:
    """From a Jinja file, or from the JSON file of a checkpoint that holds one."""
    if text := read_text(path):  # an empty template has a message of its own
        refuse_impostor(path)
    try:
        stated = json.loads(text)
    except (ValueError, RecursionError) as error:
        if path.suffix.lower() == ".json":
            raise ArgumentError(
                f"{path} is not valid JSON ({error}). Mend it, or give a Jinja file."
            ) from error
        return text
    template = stated.get("chat_template") if isinstance(stated, dict) else stated
    if isinstance(template, list):
        named = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"]
        template = named[0].get("template") if named else None
    if not isinstance(template, str):
        raise ArgumentError(f"{path} is JSON without a default chat_template. Give a Jinja file.")
    return template


@dataclass(frozen=True)
class Edits:
    settings: Mapping[str, str]
    """Each key's value, as the user wrote it."""
    removals: Sequence[str] = ()
    template_file: Path | None = None

    def check(self, header: GGUFFile) -> None:
        """Refuse from the headers, before a model is downloaded or converted."""
        with no_notices():
            self.apply(header)

    def apply(self, file: GGUFFile) -> Fields:
        old = file.metadata.fields
        new = dict(old)
        for key in [*self.removals, *self.settings]:
            if key in SPLIT_KEYS:
                raise ArgumentError(f"{key} follows from how the file is split. Use --shard-size.")
        for key in self.removals:
            if key not in old:
                raise ArgumentError(
                    f"{file.path} has no key {key!r}{_nearest(key, old)}. `quantkit inspect` lists them."
                )
            new.pop(key, None)
        # Ids last, since they may be given as tokens of a vocabulary that is itself new.
        for key in sorted(self.settings, key=lambda key: bool(_TOKEN_ID.fullmatch(key))):
            new[key] = _field(key, self.settings[key], new)
        if self.template_file:
            # Or else requests with tools would go on using the old `tool_use`.
            for key in old.keys() - self.settings.keys():
                if key.startswith(TEMPLATE_KEY) and key != TEMPLATE_KEY:
                    new.pop(key, None)
            new[TEMPLATE_KEY] = Field(ValueType.STRING, read_template(self.template_file))
            _check_template(str(self.template_file), new[TEMPLATE_KEY])
        self._check(file, new)
        return new

    def _check(self, file: GGUFFile, new: Fields) -> None:
        old = file.metadata.fields
        for key in self.settings:
            if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}."):
                _check_template(f"The value of {key}", new[key])
            if key not in old and (near := _nearest(key, old, cutoff=0.95)) and not _TOKEN_ID.fullmatch(key):
                _LOG.warning("%s had no key %r%s, so it is added.", file.path, key, near)
        if ALIGNMENT_KEY in self.settings:
            stated = new[ALIGNMENT_KEY]
            if stated.type is not ValueType.UINT32 or int(str(stated.value)).bit_count() != 1:
                raise ArgumentError(f"{ALIGNMENT_KEY} must be a uint32 and a power of two, such as 32 or 64.")
        _check_vocabulary(file.path, new, set(self.settings))
        _warn_if_it_stops_running(file, new)


def _nearest(key: str, known: Fields, cutoff: float = 0.6) -> str:
    by_lower = {name.lower(): name for name in known}
    return "".join(
        f" (nearest: {by_lower[n]!r})" for n in difflib.get_close_matches(key.lower(), by_lower, 1, cutoff)
    )


def _field(key: str, text: str, fields: Fields) -> Field:
    if key not in fields and not _KEY.fullmatch(key):
        raise ArgumentError(f"{key[:60]!r} cannot be a key. Use ASCII without spaces, like general.name.")
    if _TOKEN_ID.fullmatch(key) and not re.fullmatch(r"\s*(\w+:)?[+-]?[0-9]+\s*", text):
        tokens = _tokens(fields)
        if text not in tokens:
            raise ArgumentError(
                f"{key} cannot be {text[:60]!r}: that is neither an id nor a token of the vocabulary. "
                "`quantkit tokenize` shows the ids of a text."
            )
        text = str(tokens.index(text))
    return parse_field(key, text, fields.get(key))


def _tokens(fields: Fields) -> list[str]:
    tokens = fields[_TOKENS].value if _TOKENS in fields else None
    return tokens.first(tokens.length) if isinstance(tokens, Array) else []


def _check_vocabulary(path: Path, fields: Fields, changed: set[str]) -> None:
    """Faults that the edit does not touch are let through, so that they can be mended one at a time."""
    lengths = {
        key: array.length
        for key in _PER_TOKEN
        if key in fields and isinstance(array := fields[key].value, Array)
    }
    if changed & lengths.keys() and len(set(lengths.values())) > 1:
        found = ", ".join(f"{key} has {length:,}" for key, length in lengths.items())
        raise ArgumentError(f"{path} needs one item for each token, but {found}. Set them to equal lengths.")
    if (count := lengths.get(_TOKENS)) is None:
        return
    for key in filter(_TOKEN_ID.fullmatch, fields if _TOKENS in changed else changed):
        if type(value := fields[key].value) is not int or not 0 <= value < count:
            raise ArgumentError(
                f"{key} cannot be {shown(value, fields[key].type)}: the vocabulary of {path} has ids 0 to "
                f"{count - 1}. Give one of them, or the token's text."
            )


def _check_template(origin: str, field: Field) -> None:
    from quantkit.text.sandbox import SandboxedTemplate

    if not isinstance(source := field.value, str) or not source.strip():
        raise TemplateError(f"{origin} holds no chat template. To drop the template, use --remove.")
    if "{{" not in source and "{%" not in source:
        _LOG.warning("%s has no Jinja in it, so every conversation would give the same prompt.", origin)
        return
    try:
        template = SandboxedTemplate(source)
    except TemplateError as error:
        raise TemplateError(f"{origin} does not compile as a chat template: {error}. Mend it.") from None
    words = "A trial question"
    variables = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
    try:
        if words not in template.render({"messages": [{"role": "user", "content": words}], **variables}):
            _LOG.warning("%s leaves the user's message out of the prompt.", origin)
    except TemplateError as error:
        _LOG.warning("%s compiles, but fails on a conversation of one message: %s.", origin, error)


def _warn_if_it_stops_running(file: GGUFFile, new: Fields) -> None:
    old = file.metadata.fields
    changed = [key for key in {*old, *new} if old.get(key) is not new.get(key)]
    prefixes = (
        "general.architecture",
        f"{file.architecture}.",
        "general.type",
        "tokenizer.",
        "prism.",
        "adapter.",
    )
    if not any(key.startswith(prefixes) for key in changed):
        return
    edited = copy(file)
    edited.metadata = Metadata(new)
    try:
        _try_loading(edited)
    except Error as error:
        with suppress(Error):
            _try_loading(file)
            _LOG.warning("quantkit can run the model now, but not after this edit. It would say: %s", error)


def _try_loading(file: GGUFFile) -> None:
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.options.settings import Settings
    from quantkit.text.tokenizer import Tokenizer

    with no_notices():
        Engine(file, Settings(device="cpu"))
        Tokenizer(file)


def changes(old: Fields, new: Fields) -> Iterator[str]:
    def text(fields: Fields, key: str) -> str:
        value, kind = fields[key].value, fields[key].type
        name = f"{value.item_type.name} array" if isinstance(value, Array) else kind.name
        token = _tokens(fields)[value : value + 1] if _TOKEN_ID.fullmatch(key) and type(value) is int else []
        return f"{shown(value, kind)} ({', '.join([name.lower(), *map(repr, token)])})"

    for key in old | new:
        if key not in new:
            yield f"Removed {key}"
        elif key not in old:
            yield f"Added {key}: {text(new, key)}"
        elif old[key] is not new[key]:
            yield f"Changed {key}: {text(old, key)} -> {text(new, key)}"


def copied_tensors(file: GGUFFile) -> list[TensorSource]:
    """Also those of unknown types, of which only the id and the room they take are known."""
    return [
        TensorSource(
            tensor.name,
            GGMLType(tensor.type, tensor.type_id, 1, np.dtype(np.uint8)),
            tensor.shape,
            partial(_stored_bytes, tensor),
            tensor.nbytes,
        )
        for tensor in file.tensors.values()
    ]


def _stored_bytes(tensor: Tensor) -> Iterator[NDArray[np.uint8]]:
    flat = tensor.data.reshape(-1)
    for start in range(0, tensor.nbytes, _COPIED_BYTES):
        yield flat[start : start + _COPIED_BYTES]
        tensor.release(start, start + _COPIED_BYTES)
