"""What `quantkit.load` returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantkit.errors import ArgumentError
from quantkit.runtime.device import Floats
from quantkit.runtime.engine import Engine
from quantkit.runtime.reply import Reply
from quantkit.runtime.sampling import Sampling
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer


class Model:
    """Calls share one KV cache, and reuse the part of it that their tokens have in common."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def context(self) -> int:
        return self._engine.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._engine.file)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._engine.file, self.tokenizer)

    def logits(self, tokens: ArrayLike) -> Floats:
        """float32 [len(tokens), vocabulary], from an empty cache."""
        try:
            ids = np.asarray(tokens)
        except ValueError:
            ids = np.empty(())
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError("tokens is not a list of integers. Pass what model.tokenizer.encode gives.")
        return self._engine.all_logits(ids.tolist())

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        draft_max: int = 0,
        **sampling: Any,
    ) -> Reply:
        """Stream the assistant's next message. It raises `quantkit.Error` if it fills the context.

        Sampling takes temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n and seed. With
        `draft_max`, a step also tries up to so many tokens, copied from where the text was the same before.
        """
        request = self._template.encode(messages), max_tokens, Sampling.of(sampling)
        return Reply(self._engine, self.tokenizer, *request, continuing=False, draft_max=draft_max)

    def complete(
        self, text: str, *, max_tokens: int | None = None, draft_max: int = 0, **sampling: Any
    ) -> Reply:
        """Stream a continuation of `text`, with no chat template. Options are those of `chat`."""
        request = self.tokenizer.encode(text), max_tokens, Sampling.of(sampling)
        return Reply(self._engine, self.tokenizer, *request, continuing=bool(text), draft_max=draft_max)
