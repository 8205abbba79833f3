"""Ollama's chat, generation and embeddings."""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

from quantkit.serve.bodies import Body, ChatBody
from quantkit.serve.dialects import ollama_models
from quantkit.serve.dialects.dialect import Dialect, Query, Shape, Work, encode, single
from quantkit.serve.dialects.embeddings import EmbeddingBody, embedding
from quantkit.serve.dialects.ollama_models import timestamp
from quantkit.serve.loaded import Loaded
from quantkit.serve.messages import Content, Image
from quantkit.serve.parts import Part, Piece, merged
from quantkit.serve.pool import Pool
from quantkit.serve.reading import Json, Open, read, unsupported
from quantkit.serve.service import Order


class _Message(Open):
    role: str
    content: Content = []
    images: list[Image] = []
    tool_name: str | None = None

    @property
    def plain(self) -> Json:
        return (
            {"name": self.tool_name}
            | self.rest
            | {"role": self.role.lower(), "content": [*self.images, *self.content]}
        )


class _Request(Open):
    stream: bool = True
    format: Literal["", "json"] | Json = ""

    @property
    def fields(self) -> Json:
        form = {"type": "json_object"} if self.format == "json" else None
        schema = self.format if isinstance(self.format, dict) else None
        single(options if isinstance(options := self.rest.get("options"), dict) else {})
        return single(self.rest) | {"stream": self.stream, "response_format": form, "json_schema": schema}


class _Chat(_Request):
    messages: list[_Message] = []
    truncate: bool = True  # its clients send a whole chat, however long


class _Generate(_Request):
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "template": ("templates are Jinja, and --chat-template-file sets one", "")
    }

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: list[Image] = []
    context: list[int] = []
    raw: bool = False
    logprobs: bool = False
    top_logprobs: int = 0


class _Shape(Shape):
    MEDIA_TYPE = "application/x-ndjson"

    def __init__(
        self, order: Order, started_at: float, *, is_chat: bool, gives_context: bool = False
    ) -> None:
        super().__init__(order)
        self._started_at, self._is_chat, self._gives_context = started_at, is_chat, gives_context
        self._loaded_at = time.perf_counter()
        self._calls: list[Part] = []

    def frame(self, chunk: Json) -> str:
        return encode(chunk) + "\n"

    def ping(self) -> str:
        """Its clients take no blank line or comment."""
        return self.frame(self._chunk(Piece()))

    def chunks(self, index: int, piece: Piece) -> Iterable[Json]:
        """Calls come whole, in a chunk before the last."""
        self._calls += [part for part in piece.parts if part.kind == "call"]
        calls = self._calls if piece.finish else ()
        if calls or piece.scores or any(part.kind != "call" for part in piece.parts):
            yield self._chunk(piece, calls)
        if piece.finish:
            yield self._chunk(Piece()) | self._ending(piece.finish)

    def whole(self, choices: Sequence[Piece]) -> Json:
        (reply,) = choices
        return self._chunk(reply, [part for part in reply.parts if part.kind == "call"]) | self._ending(
            reply.finish
        )

    def _chunk(self, piece: Piece, calls: Sequence[Part] = ()) -> Json:
        extras: Json = {"thinking": reasoning} if (reasoning := piece.reasoning) else {}
        if calls and (whole := list(_whole_calls(calls))):
            extras["tool_calls"] = whole
        chunk = _chunk(self.model, piece.text, extras, self._is_chat)
        return chunk | {"logprobs": self.logprobs(piece.scores)} if piece.scores else chunk

    def _ending(self, finish: str | None) -> Json:
        reply = self.first
        return {
            "done": True,
            "done_reason": "length" if finish == "length" else "stop",
            **({"context": reply.tokens + reply.ending} if self._gives_context else {}),
            "total_duration": _nanoseconds(time.perf_counter() - self._started_at),
            "load_duration": _nanoseconds(self._loaded_at - self._started_at),
            "prompt_eval_count": reply.prompt_length,
            "prompt_eval_duration": _nanoseconds(reply.first_at - reply.started_at),
            "eval_count": reply.chosen,
            "eval_duration": _nanoseconds(reply.last_at - reply.first_at),
        }


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


def _chunk(model: str, text: str, extras: Json, is_chat: bool) -> Json:
    said = (
        {"message": {"role": "assistant", "content": text, **extras}}
        if is_chat
        else {"response": text, **extras}
    )
    return {"model": model, "created_at": timestamp(time.time()), **said, "done": False}


def _whole_calls(parts: Sequence[Part]) -> Iterable[Json]:
    for index, call in enumerate(merged(parts)):
        with suppress(ValueError, RecursionError):  # a client would run one that was cut off
            arguments = json.loads(call.text)
            yield {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}


def _loading(request: _Request, is_chat: bool) -> Work | Query:
    """A request with nothing to answer loads its model, or unloads it."""
    body = read(Body, request.rest)

    def done(model: str, reason: str) -> Json:
        return _chunk(model, "", {}, is_chat) | {"done": True, "done_reason": reason}

    def unload(pool: Pool) -> Json:
        pool.dismiss(model := pool.find(body.model))
        return done(model.card.name, "unload")

    return unload if body.keep_alive == 0 else Work(body, lambda model, key: done(model.name, "load"), None)


def _chat(given: Json) -> Work | Query:
    request, now = read(_Chat, given), time.perf_counter()
    if not request.messages:
        return _loading(request, is_chat=True)
    fields = {
        "messages": [message.plain for message in request.messages],
        "truncation": "auto" if request.truncate else "disabled",
    }
    body = read(ChatBody, request.fields | fields)
    return Work(
        body, lambda model, key: _Shape(model.service.chat(body, key), now, is_chat=True), prompt="messages"
    )


def _generate(given: Json) -> Work | Query:
    request, now = read(_Generate, given), time.perf_counter()
    if not (request.prompt or request.suffix or request.images):
        return _loading(request, is_chat=False)
    is_raw = request.raw or bool(request.suffix)
    if request.images and (is_raw or request.context):
        raise unsupported("images", "they do not go with raw, suffix or context")
    scores = request.top_logprobs if request.logprobs else None
    question = {"role": "user", "content": [*request.images, request.prompt]}
    messages = [*[{"role": "system", "content": request.system}] * bool(request.system), question]
    fields = {"messages": messages, "logprobs": request.logprobs, "top_logprobs": scores}
    body = read(ChatBody, request.fields | fields)

    def answer(model: Loaded, key: str) -> Shape:
        service = model.service
        if is_raw or (isinstance(service.chats, str) and not request.images):  # the second is a base model
            prompt = [[*request.context, request.prompt]]
            order = service.complete(body.as_text(prompt=prompt, suffix=request.suffix, logprobs=scores), key)
        else:
            order = service.chat(body, key, request.context)
        return _Shape(order, now, is_chat=False, gives_context=not (is_raw or request.images))

    return Work(body, answer, prompt="prompt")


def _embed(given: Json) -> Work:
    started_at = time.perf_counter()
    asked = {name: value for name, value in given.items() if value not in (None, "")}
    body = read(
        EmbeddingBody, {"truncate": True, "input": []} | asked
    )  # Ollama's default, on which clients rely

    def reply(model: str, vectors: list[Any], tokens: int) -> Json:
        duration = _nanoseconds(time.perf_counter() - started_at)
        return {
            "model": model,
            "embeddings": vectors,
            "total_duration": duration,
            "prompt_eval_count": tokens,
        }

    return embedding(body, reply)


def _embed_one(given: Json) -> Work:
    """The older route, whose vectors are not normalized."""
    rest = {name: value for name, value in given.items() if name != "prompt"}
    fields = {
        "input": [given["prompt"]] if given.get("prompt") else [],
        "truncate": True,
        "embd_normalize": -1,
    }
    return embedding(
        read(EmbeddingBody, rest | fields), lambda _, vectors, __: {"embedding": (vectors or [[]])[0]}
    )


DIALECT = Dialect(
    lambda error: {"error": error.message},
    {
        "/api/chat": _chat,
        "/api/generate": _generate,
        "/api/embed": _embed,
        "/api/embeddings": _embed_one,
        **ollama_models.POSTS,
    },
    ollama_models.GETS,
    "/api/",
)
