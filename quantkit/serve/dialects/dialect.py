"""What a dialect consists of: its routes, the shapes of its replies, and the shape of its errors."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from quantkit.serve.bodies import Body
from quantkit.serve.catalog import Task
from quantkit.serve.loaded import Loaded
from quantkit.serve.parts import Part, Piece, Score
from quantkit.serve.pool import Pool
from quantkit.serve.reading import Json
from quantkit.serve.refusals import RequestError
from quantkit.serve.service import Order

# Clients that split lines by Unicode's rules would break an event at these, so JSON is sent as ASCII.
encode = json.JSONEncoder(ensure_ascii=True, separators=(",", ":")).encode


class Usage(NamedTuple):
    prompt: int
    cached: int
    reply: int


class Shape(ABC):
    """The reply to one order, whole or as the chunks of a stream."""

    MEDIA_TYPE = "text/event-stream; charset=utf-8"
    END = ""

    def __init__(self, order: Order) -> None:
        self.order, self.first, self.model = order, order.generations[0], order.service.name
        self.created = int(time.time())

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def chunks(self, index: int, piece: Piece) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self, choices: Sequence[Piece]) -> Any: ...

    def frame(self, chunk: Json) -> str:
        return f"data: {encode(chunk)}\n\n"

    def ping(self) -> str:
        """Keeps a silent stream open."""
        return ": ping\n\n"

    def failure(self, error: Json) -> Json:
        """The chunk that ends a stream with the dialect's error."""
        return error

    @property
    def usage(self) -> Usage:
        firsts = self.order.generations[:: self.order.body.n]
        return Usage(
            sum(one.prompt_length for one in firsts),
            sum(one.reused or 0 for one in firsts),
            sum(one.chosen for one in self.order.generations),
        )

    def timings(self, index: int = 0) -> Json:
        """Under llama-server's names. The first token counts as prompt time."""
        one = self.order.generations[index]
        fresh = one.prompt_length - (one.reused or 0)
        reading, writing = one.first_at - one.started_at, one.last_at - one.first_at
        drafts = one.stream if one.stream and one.stream.drafted else None
        return {
            "cache_n": one.reused,
            "prompt_n": fresh,
            "prompt_ms": 1000 * reading,
            "prompt_per_token_ms": 1000 * reading / max(fresh, 1),
            "prompt_per_second": fresh / reading if reading else 0.0,
            "predicted_n": one.chosen,
            "predicted_ms": 1000 * writing,
            "predicted_per_token_ms": 1000 * writing / max(one.chosen - 1, 1),
            "predicted_per_second": (one.chosen - 1) / writing if writing else 0.0,
            **({"draft_n": drafts.drafted, "draft_n_accepted": drafts.accepted} if drafts else {}),
        }

    def spelling(self, token: int) -> str:
        return self.order.service.tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")

    def logprobs(self, scores: Sequence[Score], *, with_ids: bool = False) -> list[Json]:
        def entry(token: int, logprob: float | None) -> Json:
            spelled = list(self.order.service.tokenizer.token_bytes(token, special=True))
            named = {"id": token} if with_ids else {}
            return {**named, "token": self.spelling(token), "logprob": logprob, "bytes": spelled}

        return [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.likeliest]}
            for score in scores
        ]


class BlockShape(Shape):
    """One choice, as named events that open, fill and close a block for each call, text or reasoning."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._blocks = 0
        self._open: list[Part] = []

    def frame(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\ndata: {encode(chunk)}\n\n"

    def chunks(self, index: int, piece: Piece) -> Iterable[Json]:
        for part in piece.parts:
            if self._open and not part.continues(self._open[0]):
                yield from self._close(None)
            if not self._open:
                yield from self.begin(self._blocks, part._replace(text=""))
            self._open.append(part)
            if part.text:
                yield from self.add(self._blocks, part)
        if piece.finish:
            yield from self._close(piece.finish) if self._open else ()
            yield from self.ending(piece.finish)

    def _close(self, finish: str | None) -> Iterable[Json]:
        block = self._open[0]._replace(text="".join(part.text for part in self._open))
        self._blocks, self._open = self._blocks + 1, []
        return self.end(self._blocks - 1, block, finish)

    @abstractmethod
    def begin(self, number: int, block: Part) -> Iterable[Json]: ...

    @abstractmethod
    def add(self, number: int, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def end(self, number: int, block: Part, finish: str | None) -> Iterable[Json]:
        """Only the last block is given the reply's `finish`."""

    @abstractmethod
    def ending(self, finish: str) -> Iterable[Json]: ...


Computation: TypeAlias = Callable[[Callable[[int, int], None]], Any]
"""Gives a reply's JSON. It calls its argument before each step, which raises if the client has left."""


class Work(NamedTuple):
    """What a request wants of a model, which is loaded for it."""

    body: Body
    answer: Callable[[Loaded, str], Shape | Computation | Json]
    """Is given the client's key, and runs in a thread."""
    task: Task | None = "generate"
    prompt: str | None = None
    """The field whose tokens must fit the context."""


Query: TypeAlias = Callable[[Pool], Any]
"""What a request wants of the server itself. It gives the reply's JSON at once."""

Translation: TypeAlias = Callable[[Json], Work | Query]
"""From the body of a POST, or from the parameters of a GET."""


@dataclass(frozen=True)
class Dialect:
    error: Callable[[RequestError], Json]
    posts: Mapping[str, Translation]
    gets: Mapping[str, Translation] = field(default_factory=dict)
    prefix: str | None = None
    """Unknown paths that start so get its errors too."""


def single(body: Json) -> Json:
    """For dialects whose replies have no place for several choices."""
    if any(body.get(name) not in (None, 1) for name in ("n", "n_cmpl")):
        raise RequestError("This route gives one reply. Leave n out, or use /v1/chat/completions.", "n")
    return body
