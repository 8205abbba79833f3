"""Replies in OpenAI's shapes, whole or as the chunks of a stream."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from quantkit.serve.generation import Piece, Score
from quantkit.serve.parsing import ReplyParser, joined
from quantkit.serve.service import Order
from quantkit.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Shape(ABC):
    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, order: Order, tokenizer: Tokenizer, model: str) -> None:
        self.order, self._tokenizer = order, tokenizer
        self._head = {"id": self._PREFIX + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self._counts_apart = order.body.stream_options.include_usage
        self._unfinished = len(order.generations)

    def opening(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        chunks = [self._chunk([choice]) for choice in self._choices(index, piece)]
        self._unfinished -= bool(piece.finish)
        if not self._unfinished:
            chunks[-1]["timings"] = self.timings()
            if self._counts_apart:
                chunks.append(self._chunk([]) | {"usage": self.usage(), "timings": self.timings()})
        return chunks

    def whole(self, pieces: Sequence[Sequence[Piece]]) -> Json:
        choices = []
        for index, own in enumerate(pieces):
            scores = [score for piece in own for score in piece.scores]
            choices.append(self._whole(index, Piece("".join(p.text for p in own), scores, own[-1].finish)))
        counts = {"usage": self.usage(), "timings": self.timings()}
        return {**self._head, "object": self._WHOLE, "choices": choices, **counts}

    def usage(self) -> Json:
        firsts = self.order.generations[:: self.order.body.n]
        prompt, chosen = (
            sum(one.prompt_length for one in firsts),
            sum(g.chosen for g in self.order.generations),
        )
        return {
            "prompt_tokens": prompt,
            "completion_tokens": chosen,
            "total_tokens": prompt + chosen,
            "prompt_tokens_details": {"cached_tokens": sum(one.reused or 0 for one in firsts)},
        }

    def timings(self) -> Json:
        """Of the first choice, under llama-server's names. The first token counts as prompt time."""
        one = self.order.generations[0]
        fresh = one.prompt_length - (one.reused or 0)
        reading, writing = one.first_at - one.started_at, one.last_at - one.first_at
        return {
            "cache_n": one.reused,
            "prompt_n": fresh,
            "prompt_ms": 1000 * reading,
            "prompt_per_second": fresh / reading if reading else 0.0,
            "predicted_n": one.chosen,
            "predicted_ms": 1000 * writing,
            "predicted_per_second": (one.chosen - 1) / writing if writing else 0.0,
        }

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._counts_apart else {}
        return {**self._head, "object": self._CHUNK, "choices": choices, **usage}

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode(errors="backslashreplace")

    @abstractmethod
    def _choices(self, index: int, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def _whole(self, index: int, piece: Piece) -> Json: ...


class TextShape(Shape):
    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _choices(self, index: int, piece: Piece) -> list[Json]:
        return [self._whole(index, piece)]

    def _whole(self, index: int, piece: Piece) -> Json:
        logprobs = self._logprobs(piece.scores) if self.order.has_scores else None
        return {"index": index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish}

    def _logprobs(self, scores: Sequence[Score]) -> Json:
        def likeliest(score: Score) -> Json | None:
            if score.logprob is None:
                return None
            return {self._spelling(token): p for token, p in [*score.likeliest, (score.token, score.logprob)]}

        return {
            "tokens": [self._spelling(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": list(map(likeliest, scores)),
            "text_offset": [score.offset for score in scores],
        }


class ChatShape(Shape):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, tokenizer: Tokenizer, model: str, splits_reasoning: bool) -> None:
        super().__init__(order, tokenizer, model)
        self._parsers = [ReplyParser(order.form, splits_reasoning) for _ in order.generations]

    def opening(self) -> Iterator[Json]:
        for index in range(len(self._parsers)):
            yield self._chunk([_choice(index, delta={"role": "assistant", "content": ""})])

    def _choices(self, index: int, piece: Piece) -> list[Json]:
        deltas = self._parsers[index].feed(piece.text, is_last=bool(piece.finish))
        choices = [_choice(index, delta=delta) for delta in deltas or [{}] * bool(piece.scores)]
        if piece.scores:
            choices[0]["logprobs"] = self._logprobs(piece.scores)
        if piece.finish:
            choices.append(_choice(index, delta={}, finish_reason=self._finish(index, piece)))
        return choices

    def _whole(self, index: int, piece: Piece) -> Json:
        message = joined(self._parsers[index].feed(piece.text, is_last=True))
        logprobs = self._logprobs(piece.scores) if self.order.has_scores else None
        return _choice(index, message=message, logprobs=logprobs, finish_reason=self._finish(index, piece))

    def _finish(self, index: int, piece: Piece) -> str | None:
        return "tool_calls" if piece.finish == "stop" and self._parsers[index].calls else piece.finish

    def _logprobs(self, scores: Sequence[Score]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelled = list(self._tokenizer.token_bytes(token, special=True))
            return {"token": self._spelling(token), "logprob": logprob, "bytes": spelled}

        content = [
            entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.likeliest]}
            for score in scores
        ]
        return {"content": content, "refusal": None}


def _choice(index: int, **fields: Any) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}
