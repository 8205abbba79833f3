"""The models that a server offers, and what can be said of each without loading it."""

import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from quantkit.format.values import Array
from quantkit.notices import no_notices
from quantkit.quantizer.recipes import RECIPES
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.sampling import Sampling
from quantkit.serve.infill import can_infill
from quantkit.text.vocabulary import Vocabulary

Task: TypeAlias = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class Card:
    """It holds no reference to the model's file."""

    names: tuple[str, ...]
    """Replies carry the first."""
    open: Callable[[], Engine]
    task: Task
    context: int
    trained_context: int
    sees: bool
    file_name: str
    size: int
    modified: float
    parameters: int
    recipe: str
    vocabulary: int
    width: int
    metadata: dict[str, Any]
    """Without arrays."""
    template: str
    sampling: Sampling
    infills: bool
    special_tokens: dict[str, str]

    @classmethod
    def of(cls, names: tuple[str, ...], engine: Engine, reopen: Callable[[], Engine] | None = None) -> "Card":
        """Without `reopen` it keeps the engine, and the model can never be unloaded."""
        file, pooling = engine.file, engine.pooling
        values = {key: field.value for key, field in file.metadata.fields.items()}
        metadata = {
            _text(key): _plain(value) for key, value in values.items() if not isinstance(value, Array)
        }
        with no_notices():  # loading gives them
            vocabulary, sampling = Vocabulary(file, {}), Sampling.of_file(file)
        ends = {role: token for role, token in vocabulary.roles.items() if role in ("bos", "eos")}
        kind = metadata.get("general.file_type")
        return cls(
            tuple(map(_text, names)),
            reopen or (lambda: engine),
            "generate" if pooling is None else "rerank" if pooling.kind == "rank" else "embed",
            engine.context,
            engine.trained_context,
            engine.vision is not None,
            _text(file.path.name),
            sum(shard.stat().st_size for shard in file.shards),
            file.path.stat().st_mtime,
            sum(tensor.size for tensor in file.tensors.values()),
            next(
                (name for name, one in RECIPES.items() if kind is not None and one.file_type == kind),
                "unknown",
            ),
            engine.architecture.vocabulary,
            pooling.width if pooling else engine.architecture.width,
            metadata,
            str(metadata.get("tokenizer.chat_template", "")),
            sampling,
            can_infill(vocabulary),
            {f"{role}_token": _text(vocabulary.tokens[token]) for role, token in ends.items()},
        )

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def thinks(self) -> bool:
        return bool(re.search("think|reasoning_effort", self.template, re.IGNORECASE))

    @property
    def digest(self) -> str:
        """Tells models and their versions apart. It is no checksum of the weights."""
        return hashlib.sha256(repr((self.names, self.size, self.modified)).encode()).hexdigest()


def plain_name(name: str) -> str:
    """Ollama's clients add a tag."""
    return name.lower().removesuffix(":latest")


def _text(text: str) -> str:
    return text.encode(errors="replace").decode()


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return _text(value) if isinstance(value, str) else value
