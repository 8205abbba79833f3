"""The networks that guess a reply's next tokens: a model's draft head, or a second model."""

from collections.abc import Collection, Hashable, Mapping
from typing import Protocol

from quantkit.runtime.cache.handover import Handover
from quantkit.runtime.cache.pages import common_length
from quantkit.runtime.cache.sequences import Running
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.draft_head import HeadRunner
from quantkit.runtime.instance import Instance


class Text(Protocol):
    tokens: list[int]
    """Only ever appended to."""
    tenant: Hashable
    sequence: Running | None


class Guesser(Protocol):
    usual_cost: float
    """Of a guess, in steps of the model, until it is measured."""

    def keep_only(self, texts: Collection[Text]) -> None: ...

    def lag(self, text: Text, room: int) -> int | None:
        """The rows that it must compute for a first guess, of up to `room`; None if it can make none."""

    def logits(self, drafts: Mapping[Text, list[int]], handover: Handover) -> Floats:
        """After each text and its guesses, which start empty and grow by one from call to call."""


class HeadGuesser:
    usual_cost = 0.15

    def __init__(self, head: HeadRunner) -> None:
        self._head = head

    def keep_only(self, texts: Collection[Text]) -> None:
        """What it keeps goes with each sequence."""

    def lag(self, text: Text, room: int) -> int | None:
        return self._head.lag(text.sequence, len(text.tokens)) if text.sequence else None

    def logits(self, drafts: Mapping[Text, list[int]], handover: Handover) -> Floats:
        texts = [(text.sequence, text.tokens, own) for text, own in drafts.items() if text.sequence]
        return self._head.logits(texts, handover)


class _Copy:
    """A text as the draft model reads it: without images, and without tokens that it lacks."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.read = self.agreed = 0
        """How much of the text is in it, and how much of it the cache is known to have right."""


class ModelGuesser:
    """It has a cache of its own, and reads a text only when a guess is wanted."""

    def __init__(self, draft: Instance, model: Instance) -> None:
        self._draft, self._cache, self._rows = draft, draft.new_cache(), draft.loaded_plan().rows
        self._copies: dict[Text, _Copy] = {}
        ours, theirs = (sum(t.nbytes for t in each.file.tensors.values()) for each in (draft, model))
        self.usual_cost = ours / theirs

    def keep_only(self, texts: Collection[Text]) -> None:
        self._cache.recover()
        for text in [text for text in self._copies if text not in texts]:
            if (copy := self._copies.pop(text)) in self._cache:
                self._take_back(copy, len(copy.tokens))
                self._cache.end(copy)

    def lag(self, text: Text, room: int) -> int | None:
        if not (copy := self._copies.get(text)):
            copy = self._copies[text] = _Copy()
        vocabulary, fresh = self._draft.architecture.vocabulary, text.tokens[copy.read :]
        copy.tokens += [token for token in fresh if 0 <= token < vocabulary]
        copy.read = len(text.tokens)
        if not 0 < len(copy.tokens) <= self._draft.context - room:
            return None
        if copy not in self._cache:
            if not (self._cache.has_slot and self._cache.available_pages):
                return None
            length = len(copy.tokens)
            copy.agreed = self._cache.begin(copy, text.tenant, copy.tokens, length, length - 1)
        if self._cache.lacking(copy, len(copy.tokens) + room) * len(self._copies) > self._cache.page_count:
            return None
        return max(len(copy.tokens) - copy.agreed, 1)

    def _take_back(self, copy: _Copy, most: int) -> bool:
        kept = min(common_length(copy.tokens, self._cache.tokens(copy), copy.agreed), most)
        return self._cache.rewind(copy, kept)

    def _rest(self, text: Text) -> list[int]:
        """Computes all but the last few tokens, and gives those."""
        cache, copy = self._cache, self._copies[text]
        if not self._take_back(copy, last := len(copy.tokens) - 1):
            cache.end(copy)
            copy.agreed = cache.begin(copy, text.tenant, copy.tokens, last + 1, last)
        while (start := len(cache.tokens(copy))) < last + 1 - max(self._rows // len(self._copies), 1):
            cache.run({copy: copy.tokens[start : min(start + self._rows, last)]}, [])
        copy.agreed = start
        return copy.tokens[start:]

    def logits(self, drafts: Mapping[Text, list[int]], handover: Handover) -> Floats:
        additions: dict[Hashable, list[int]] = {}
        lasts: list[int] = []
        for text, guesses in drafts.items():
            additions[self._copies[text]] = tokens = guesses[-1:] or self._rest(text)
            lasts.append((lasts[-1] if lasts else -1) + len(tokens))
        drafted: dict[Hashable, int] = {self._copies[text]: len(own) for text, own in drafts.items()}
        logits = self._cache.run(additions, lasts, drafted, handover)
        for text in drafts:
            self._copies[text].agreed = len(self._copies[text].tokens)
        return logits
