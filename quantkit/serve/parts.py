"""A reply as every dialect receives it: one stream of text, reasoning and calls."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple


class Part(NamedTuple):
    kind: Literal["text", "reasoning", "call"]
    text: str
    """Of a call, its arguments in JSON."""
    name: str = ""
    """Only the first part of a call has this, and its id."""
    id: str = ""

    def continues(self, earlier: "Part") -> bool:
        return self.kind == earlier.kind and not self.name


class Score(NamedTuple):
    token: int
    offset: int
    """Where its text starts."""
    logprob: float | None
    """None for the first of a prompt."""
    likeliest: Sequence[tuple[int, float]] = ()


class Piece(NamedTuple):
    """What a token or a few have added."""

    parts: Sequence[Part] = ()
    scores: Sequence[Score] = ()
    finish: str | None = None
    """stop, length or tool_calls."""
    error: Exception | None = None

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")


def parts_of(deltas: Iterable[Mapping[str, Any]]) -> Iterator[Part]:
    """From what the parser gives."""
    for delta in deltas:
        if text := delta.get("reasoning_content"):
            yield Part("reasoning", text)
        if text := delta.get("content"):
            yield Part("text", text)
        for call in delta.get("tool_calls", ()):
            yield Part(
                "call", call["function"]["arguments"], call["function"].get("name", ""), call.get("id", "")
            )


def merged(parts: Iterable[Part]) -> list[Part]:
    """With one part for each call, and for each stretch of text or reasoning."""
    runs: list[list[Part]] = []
    for part in parts:
        if not (runs and part.continues(runs[-1][0])):
            runs.append([])
        runs[-1].append(part)
    return [run[0]._replace(text="".join(part.text for part in run)) for run in runs]


def whole(pieces: Sequence[Piece]) -> Piece:
    parts = merged(part for piece in pieces for part in piece.parts)
    return Piece(parts, [score for piece in pieces for score in piece.scores], pieces[-1].finish)
