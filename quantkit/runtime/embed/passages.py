"""The tokens that a model reads for a text, or for a query and a document."""

import re
from collections.abc import Sequence
from numbers import Integral

from quantkit.errors import ArgumentError, ContextFullError, TemplateError
from quantkit.format import GGUFFile
from quantkit.text.tokenizer import Tokenizer

Text = str | Sequence[int]
"""Token ids are taken as they are, with nothing put around them."""

_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
_PLACES = re.compile(r"(\{query\}|\{document\})")


class Passages:
    """Spellings of control tokens are ordinary text here."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, limit: int) -> None:
        self._file, self._tokenizer, self._limit = file, tokenizer, limit
        self._before, self._after = tokenizer.around

    def of_texts(self, texts: Sequence[Text], truncate: bool) -> list[list[int]]:
        _check_list(texts, "texts")
        return [self._of_text(text, f"Text {index}", truncate) for index, text in enumerate(texts)]

    def _of_text(self, text: Text, name: str, truncate: bool) -> list[int]:
        if isinstance(text, str):
            return self._fitted(self._before, self._plain(text), self._after, name, truncate)
        if not _is_list(text) or not all(isinstance(token, Integral) for token in text):
            raise ArgumentError(f"{name} is a {type(text).__name__}. Give a string, or a list of token ids.")
        return self._fitted([], [int(token) for token in text], [], name, truncate)

    def of_pairs(
        self, query: str, documents: Sequence[str], truncate: bool, *, needs_prompt: bool
    ) -> list[list[int]]:
        """A model that answers yes or no `needs_prompt`, which asks it the question."""
        _check_list(documents, "documents")
        asked, template = self._plain(query), self._file.get(_TEMPLATE_KEY, str, "")
        if (template or needs_prompt) and len(set(_PLACES.findall(template))) < 2:
            raise TemplateError(
                f"{self._file.path} lacks a prompt with {{query}} and {{document}} in it ({_TEMPLATE_KEY}). "
                "Give the model's checkpoint instead, or store its prompt with `quantkit edit --set`."
            )
        pairs = []
        for index, document in enumerate(documents):
            if not isinstance(document, str):
                raise ArgumentError(f"Document {index} is a {type(document).__name__}. Give a string.")
            parts = self._filled(template, query, document) if template else self._joined(asked, document)
            pairs.append(self._fitted(*parts, f"Document {index}, with the query,", truncate))
        return pairs

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_bos=False, parse_special=False)

    def _joined(self, query: list[int], document: str) -> tuple[list[int], list[int], list[int]]:
        return [*self._before, *query, *self._tokenizer.between], self._plain(document), self._after

    def _filled(self, template: str, query: str, document: str) -> tuple[list[int], list[int], list[int]]:
        """The prompt is tokenized whole, since a token may span the document's first or last character."""
        prompt, spans, span = "", [], (0, 0)
        for part in _PLACES.split(template):
            text = {"{query}": query, "{document}": document}.get(part)
            if text is not None:
                spans.append((len(prompt), len(prompt) + len(text)))
                span = spans[-1] if part == "{document}" else span
            prompt += part if text is None else text
        tokens = self._tokenizer.encode(prompt, add_bos=False, literal=spans)
        if len(tokens) <= self._limit:
            return [], tokens, []
        earlier = [one for one in spans if one[1] <= span[0]]
        start = len(self._tokenizer.encode(prompt[: span[0]], add_bos=False, literal=earlier))
        stop = len(tokens) - len(self._tokenizer.encode(prompt[span[1] :], add_bos=False))
        return tokens[:start], tokens[start:stop], tokens[max(start, stop) :]

    def _fitted(
        self, before: list[int], tokens: list[int], after: list[int], name: str, truncate: bool
    ) -> list[int]:
        """Only `tokens` may lose their end."""
        room = self._limit - len(before) - len(after)
        if len(tokens) > room and not (truncate and room > 0):
            remedy = (
                "The query leaves no room: shorten it." if room <= 0 else "Split it, or ask for truncation."
            )
            raise ContextFullError(
                f"{name} has {len(before) + len(tokens) + len(after):,} tokens, but the context holds "
                f"{self._limit:,}. {remedy}"
            )
        if not (whole := [*before, *tokens[:room], *after]):
            raise ArgumentError(f"{name} is empty, and this model needs at least one token. Leave it out.")
        return whole


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _check_list(items: object, name: str) -> None:
    if not _is_list(items):
        raise ArgumentError(f"{name} is a {type(items).__name__}. Give a list, even for just one.")
