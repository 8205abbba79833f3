"""OpenAI's chat completions, completions and list of models."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from quantkit.serve.bodies import ChatBody, TextBody
from quantkit.serve.dialects.dialect import Dialect, Query, Shape, Work
from quantkit.serve.loaded import Loaded
from quantkit.serve.parts import Part, Piece, Score
from quantkit.serve.pool import Model, Pool
from quantkit.serve.reading import Json, read
from quantkit.serve.refusals import RequestError
from quantkit.serve.service import Order

_TEXT_TOKENS = 16  # OpenAI's default for a completion
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_of(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


class _Choices(Shape):
    END = "data: [DONE]\n\n"
    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._head = {
            "id": self._PREFIX + secrets.token_hex(12),
            "created": self.created,
            "model": self.model,
        }
        self._counts_apart = order.body.stream_options.include_usage
        self._has_scores, self._unfinished = order.body.alternatives is not None, len(order.generations)

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        chunks = [self._chunk([choice]) for choice in self._choices(index, piece)]
        self._unfinished -= bool(piece.finish)
        if not self._unfinished:
            chunks[-1]["timings"] = self.timings()
            if self._counts_apart:
                chunks.append(self._chunk([]) | self._counts())
        return chunks

    def whole(self, choices: Sequence[Piece]) -> Json:
        listed = [self._whole(index, piece) for index, piece in enumerate(choices)]
        return {**self._head, "object": self._WHOLE, "choices": listed, **self._counts()}

    def _counts(self) -> Json:
        prompt, cached, reply = self.usage
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        return {"usage": usage, "timings": self.timings()}

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._counts_apart else {}
        return {**self._head, "object": self._CHUNK, "choices": choices, **usage}

    def _choices(self, index: int, piece: Piece) -> list[Json]:
        return [self._whole(index, piece)]

    @abstractmethod
    def _whole(self, index: int, piece: Piece) -> Json: ...


class _TextShape(_Choices):
    _PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    def _whole(self, index: int, piece: Piece) -> Json:
        logprobs = self._columns(piece.scores) if self._has_scores else None
        return {"index": index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish}

    def _columns(self, scores: Sequence[Score]) -> Json:
        def likeliest(score: Score) -> Json | None:
            if score.logprob is None:
                return None
            return {self.spelling(token): p for token, p in [*score.likeliest, (score.token, score.logprob)]}

        return {
            "tokens": [self.spelling(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": list(map(likeliest, scores)),
            "text_offset": [score.offset for score in scores],
        }


class _ChatShape(_Choices):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, has_functions: bool) -> None:
        """With `functions` in place of tools, the reply has the older form too."""
        super().__init__(order)
        self._has_functions, self._calls = has_functions, [0] * len(order.generations)

    def opening(self) -> Iterator[Json]:
        for index in range(len(self._calls)):
            yield self._chunk([_choice(index, delta={"role": "assistant", "content": ""})])

    def _choices(self, index: int, piece: Piece) -> list[Json]:
        deltas = [self._delta(index, part) for part in piece.parts] or [{}] * bool(piece.scores)
        choices = [_choice(index, delta=delta) for delta in deltas]
        if piece.scores:
            choices[0]["logprobs"] = self._scores(piece)
        if piece.finish:
            choices.append(_choice(index, delta={}, finish_reason=self._finish(piece)))
        return choices

    def _delta(self, index: int, part: Part) -> Json:
        if part.kind != "call":
            return {"content" if part.kind == "text" else "reasoning_content": part.text}
        self._calls[index] += bool(part.name)
        call = _call(part) if part.name else {"function": {"arguments": part.text}}
        return self._calling([{"index": self._calls[index] - 1, **call}])

    def _whole(self, index: int, piece: Piece) -> Json:
        calls = [_call(part) for part in piece.parts if part.kind == "call"]
        message = {"role": "assistant", "content": piece.text or (None if calls else "")}
        message |= {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        message |= self._calling(calls) if calls else {}
        logprobs = self._scores(piece) if self._has_scores else None
        return _choice(index, message=message, logprobs=logprobs, finish_reason=self._finish(piece))

    def _calling(self, calls: list[Json]) -> Json:
        return {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}

    def _finish(self, piece: Piece) -> str | None:
        return "function_call" if self._has_functions and piece.finish == "tool_calls" else piece.finish

    def _scores(self, piece: Piece) -> Json:
        return {"content": self.logprobs(piece.scores), "refusal": None}


def _choice(index: int, **fields: object) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None, **fields}


def _call(part: Part) -> Json:
    return {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.text}}


def _has_functions(given: Json) -> bool:
    return isinstance(given.get("functions"), list) and bool(given["functions"]) and not given.get("tools")


def chat_body(given: Json) -> ChatBody:
    if _has_functions(given):
        given, choice = dict(given), given.get("function_call")
        given.pop("function_call", None)
        given["tools"] = [{"function": function} for function in given.pop("functions")]
        given["tool_choice"] = {"function": choice} if isinstance(choice, dict) else choice
        given["parallel_tool_calls"] = False
    return read(ChatBody, given)


def counting(body: ChatBody, **fields: str) -> Work:
    return Work(
        body, lambda model, key: {**fields, "input_tokens": len(model.service.conversation(body).encode())}
    )


def _chat(given: Json) -> Work:
    body, is_old = chat_body(given), _has_functions(given)
    return Work(body, lambda model, key: _ChatShape(model.service.chat(body, key), is_old), prompt="messages")


def _count(given: Json) -> Work:
    return counting(chat_body(given), object="response.input_tokens")


def _complete(given: Json) -> Work:
    body = read(TextBody, given)

    def answer(model: Loaded, key: str) -> Shape:
        has_limit = "max_tokens" in body.model_fields_set or "max_tokens" in model.service.config.defaults
        limited = body if has_limit else body.model_copy(update={"max_tokens": _TEXT_TOKENS})
        return _TextShape(model.service.complete(limited, key))

    return Work(body, answer, prompt="prompt")


def _entry(model: Model, name: str) -> Json:
    card = model.card
    return {
        "id": name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "quantkit",
        # Clients look for it under OpenRouter's name, vLLM's or llama-server's.
        "context_length": model.context,
        "max_model_len": model.context,
        "meta": {
            "n_ctx": model.context,
            "n_ctx_train": card.trained_context,
            "n_vocab": card.vocabulary,
            "n_embd": card.width,
            "n_params": card.parameters,
            "size": card.size,
        },
        "architecture": {
            "input_modalities": ["text", *["image"] * card.sees],
            "output_modalities": [{"generate": "text", "embed": "embeddings", "rerank": "rerank"}[card.task]],
        },
        "status": {"value": "loaded" if model.loaded else "unloaded"},
    }


def _models(given: Json) -> Query:
    def answer(pool: Pool) -> Json:
        return {
            "object": "list",
            "data": [_entry(one, name) for one in pool.offered for name in one.card.names],
        }

    return answer


def _model(given: Json) -> Query:
    return lambda pool: _entry(pool.named(given["name"]), given["name"])


DIALECT = Dialect(
    error_of,
    {
        **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), _chat),
        **dict.fromkeys(("/v1/chat/completions/input_tokens", "/chat/completions/input_tokens"), _count),
        "/v1/completions": _complete,
    },
    {"/v1/models": _models, "/models": _models, "/v1/models/{name:path}": _model},
)
