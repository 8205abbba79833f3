"""What `quantkit.load` returns."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantkit.errors import ArgumentError
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.embed.embedder import Embedder
from quantkit.runtime.embed.passages import Text
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.drafting import Drafter
from quantkit.runtime.generate.marks import chat_marks, text_marks
from quantkit.runtime.generate.reply import Generation, Reply
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.generate.turns import Turns
from quantkit.runtime.images.parts import with_images
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer


class Model:
    """Calls take turns at one cache, and reuse the part of it that their tokens have in common."""

    def __init__(self, engine: Engine) -> None:
        self._loaded = engine
        self._turns = Turns()

    @cached_property
    def _engine(self) -> Engine:
        return self._loaded.for_generating()

    @cached_property
    def _drafter(self) -> Drafter:
        return Drafter(self._engine)

    @property
    def context(self) -> int:
        return self._loaded.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._loaded.file)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._engine.file, self.tokenizer)

    @cached_property
    def _sampling(self) -> Sampling:
        return Sampling.of_file(self._engine.file)

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder(self._loaded, self.tokenizer)

    def embed(
        self,
        texts: Sequence[Text],
        *,
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Floats:
        """float32 [len(texts), width or dimensions], each row of length 1 if `normalize`.

        A text is a string or a list of token ids. One beyond the context is refused, unless `truncate`.
        """
        with self._turns.one():
            return self._embedder.vectors(self._embedder.tokenize(texts, truncate), normalize, dimensions)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> Floats:
        """float32 [len(documents)]: raw scores, in the documents' order. Higher is more relevant."""
        with self._turns.one():
            return self._embedder.scores(self._embedder.tokenize_pairs(query, documents, truncate))

    def logits(self, tokens: ArrayLike) -> Floats:
        """float32 [len(tokens), vocabulary], from an empty cache."""
        try:
            ids = np.asarray(tokens)
        except ValueError:
            ids = np.empty(())
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ArgumentError("tokens is not a list of integers. Pass what model.tokenizer.encode gives.")
        with self._turns.one():
            return self._engine.all_logits(ids.tolist())

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        draft_max: int | None = None,
        enable_thinking: bool = True,
        **sampling: Any,
    ) -> Reply:
        """Stream the assistant's next message. It raises `quantkit.Error` if it fills the context.

        A message's content may be a list of parts: {"type": "text", "text": ...} and {"type": "image",
        "image": ...}, which takes a path, bytes, a data: URL or a Pillow image.

        Sampling takes temperature, top_k, top_p, min_p, repeat_penalty, repeat_last_n, seed and the xtc_ and
        mirostat options. Each defaults to the file's own value, and then to llama.cpp's. `draft_max` limits
        the tokens that a step guesses ahead, and 0 turns that off.
        """
        encode = partial(self._template.encode, variables={"enable_thinking": enable_thinking})
        prompt = encode(messages := with_images(messages, self._engine, paths=True))
        marks = chat_marks(prompt, messages, encode) if self._engine.caches.takes_snapshots else ()
        return self._reply(prompt, marks, max_tokens, draft_max, sampling, continuing=False)

    def complete(
        self, text: str, *, max_tokens: int | None = None, draft_max: int | None = None, **sampling: Any
    ) -> Reply:
        """Stream a continuation of `text`, with no chat template. Options are those of `chat`."""
        prompt = self.tokenizer.encode(text)
        return self._reply(prompt, text_marks(prompt), max_tokens, draft_max, sampling, continuing=bool(text))

    def _reply(
        self,
        prompt: list[int],
        marks: Sequence[int],
        most: int | None,
        draft_max: int | None,
        sampling: dict[str, Any],
        *,
        continuing: bool,
    ) -> Reply:
        request = prompt, most, self._sampling.but(sampling)
        generation = Generation(
            self._engine,
            self.tokenizer,
            *request,
            continuing=continuing,
            drafter=lambda: self._drafter,
            draft_max=draft_max,
            marks=marks,
        )
        return Reply(generation, self._turns)
