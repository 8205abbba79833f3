"""Packs many texts into each step of an engine, and pools each text's hidden states."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from quantkit.checks import check_number
from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.forking import ForkSafeLock
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.step import GPU_ROWS, pages_for
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.embed.head import Head
from quantkit.runtime.embed.passages import Passages, Text
from quantkit.runtime.engine import Engine
from quantkit.text.tokenizer import Tokenizer

Progress = Callable[[int, int], None]
"""Is given the texts done and their total, before each step. What it raises ends the call."""


class Embedder:
    """Construction loads no weight. Threads may share one: their calls take turns between steps.

    A request is `tokenize` and then `vectors`, or `tokenize_pairs` and then `scores`. The first of each
    makes all the checks, and does not wait for the engine. Nothing is kept from one call to the next.
    """

    def __init__(self, engine: Engine, tokenizer: Tokenizer | None = None) -> None:
        if engine.pooling is None or engine.pooling.kind == "none":
            raise ArgumentError(
                f"{engine.file.path} has no pooling, which makes one vector of a text's. Use an embedding "
                "model, or choose one with --pooling (pooling= in Python): mean, cls or last."
            )
        self._engine, self._pooling = engine, engine.pooling
        self.width = self._pooling.width
        self.reranks = self._pooling.kind == "rank"
        """Whether it gives scores. If so, it gives no vectors."""
        self._passages = Passages(engine.file, tokenizer or Tokenizer(engine.file), engine.context)
        self._lock = ForkSafeLock()
        self._labels = engine.file.get(f"{engine.file.architecture}.classifier.output_labels", list, [])

    def tokenize(self, texts: Sequence[Text], truncate: bool = False) -> list[list[int]]:
        """A text beyond the context raises ContextFullError, or with `truncate` loses its end."""
        if self.reranks:
            raise ArgumentError(
                f"{self._engine.file.path} is a reranker, which gives scores and not vectors. "
                "Give it a query and documents, or use an embedding model."
            )
        return self._checked(self._passages.of_texts(texts, truncate))

    def tokenize_pairs(self, query: str, documents: Sequence[str], truncate: bool = False) -> list[list[int]]:
        """Truncation shortens only the document."""
        if not self.reranks:
            raise ArgumentError(
                f"{self._engine.file.path} is an embedding model, which gives vectors and not scores. "
                "Use a reranker, or compare the vectors."
            )
        if self.width > 1 and self._labels != ["yes", "no"]:
            raise UnsupportedError(
                f"{self._engine.file.path} is a classifier with {self.width:,} labels. Use a reranker, "
                "which has one score."
            )
        return self._checked(self._passages.of_pairs(query, documents, truncate, needs_prompt=self.width > 1))

    def _checked(self, passages: list[list[int]]) -> list[list[int]]:
        for tokens in passages:
            self._engine.check(tokens)
        return passages

    def vectors(
        self,
        passages: Sequence[list[int]],
        normalize: bool = True,
        dimensions: int | None = None,
        progress: Progress | None = None,
    ) -> Floats:
        """[passages, dimensions or width]. They are cut to `dimensions` first, and then made of length 1."""
        if dimensions is not None:
            check_number("The number of dimensions", dimensions, 1, self.width, whole=True)
        vectors = np.ascontiguousarray(self._results(passages, progress)[:, :dimensions])
        if normalize:
            lengths = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=1, keepdims=True))
            vectors /= np.where(lengths > 0, lengths, 1)
        return vectors

    def scores(self, pairs: Sequence[list[int]], progress: Progress | None = None) -> Floats:
        """[pairs], as logits: their sigmoid is the probability that the document is relevant."""
        logits = self._results(pairs, progress)
        return logits[:, 0] if self.width == 1 else logits[:, 0] - logits[:, 1]

    @cached_property
    def _cache(self) -> CacheManager:
        return self._engine.new_cache()

    @cached_property
    def _head(self) -> Head:
        return Head(self._engine.file, self._pooling)

    def _results(self, passages: Sequence[list[int]], progress: Progress | None) -> Floats:
        results, done = np.empty((len(passages), self.width), np.float32), 0
        report = progress or (lambda done, total: None)
        while done < len(passages):
            with self._lock:
                self._cache.clear()
                batch = self._begin(passages, done)
                sums = np.zeros((len(batch), self._engine.recording.output.width))
                for parts in self._steps(batch):
                    report(done, len(passages))
                    sums += self._summed(batch, parts)
                self._engine.check_logits(pooled := sums.astype(np.float32))
                for tokens, vector in zip(batch, pooled, strict=True):
                    results[done] = self._head(vector / np.float32(len(self._wanted(tokens))))
                    done += 1
        self._engine.check_logits(results)
        return results

    def _begin(self, passages: Sequence[list[int]], first: int) -> list[list[int]]:
        """Starts as many as one step has room for, and at least one."""
        cache, batch = self._cache, list[list[int]]()
        # An encoder's step can hold its whole context, but so many rows gain nothing and take memory.
        rows, pages = min(self._engine.loaded_plan().rows, GPU_ROWS), cache.available_pages
        for index in range(first, len(passages)):
            tokens = passages[index]
            rows, pages = rows - len(tokens), pages - pages_for(len(tokens))
            if batch and (rows < 0 or pages < 0 or not cache.has_slot):
                break
            cache.begin(len(batch), None, tokens, len(tokens), 0)
            batch.append(tokens)
        return batch

    def _steps(self, batch: list[list[int]]) -> Iterator[slice]:
        """The positions of each step. Only a decoder's text, alone in its batch, can need several."""
        rows = self._engine.loaded_plan().rows
        return (slice(start, start + rows) for start in range(0, len(batch[0]), rows))

    def _wanted(self, tokens: list[int]) -> range:
        every = range(len(tokens))
        return {"mean": every, "cls": every[:1], "last": every[-1:]}[self._pooling.rows]

    def _summed(self, batch: list[list[int]], part: slice) -> Floats:
        """Runs a step, and adds up each text's wanted states."""
        additions: dict[Hashable, list[int]] = {number: tokens[part] for number, tokens in enumerate(batch)}
        rows, counts, first = list[int](), [], -part.start
        for tokens, added in zip(batch, additions.values(), strict=True):
            wanted = self._wanted(tokens)
            own = range(first + max(wanted.start, part.start), first + min(wanted.stop, part.stop))
            rows += own
            counts.append(len(own))
            first += len(added)
        states = self._cache.run(additions, rows)
        return np.stack([states[a:b].sum(axis=0) for a, b in pairwise(accumulate(counts, initial=0))])
