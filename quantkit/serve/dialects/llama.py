"""llama-server's own routes."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import reduce
from importlib.metadata import version
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from quantkit.runtime.generate.sampling import OPTIONS, Sampling
from quantkit.serve.bodies import Body, TextBody, either
from quantkit.serve.dialects import openai
from quantkit.serve.dialects.dialect import Dialect, Query, Shape, Work
from quantkit.serve.dialects.embeddings import EmbeddingBody, embedding
from quantkit.serve.loaded import Loaded
from quantkit.serve.messages import listed
from quantkit.serve.parts import Piece
from quantkit.serve.pool import Pool
from quantkit.serve.reading import Json, Lenient, Open, read, unsupported
from quantkit.serve.refusals import RequestError
from quantkit.serve.service import Order
from quantkit.serve.truncation import prompt_room

_Mixed = Annotated[list[str | int], BeforeValidator(listed)]
_TYPES = {404: "not_found_error", 503: "unavailable_error"}
_MISSING = object()


def _error(error: RequestError) -> Json:
    kind = _TYPES.get(error.status, openai.error_of(error)["error"]["type"])
    kind = "exceed_context_size_error" if error.code == "context_length_exceeded" else kind
    return {"error": {"code": error.status, "message": error.message, "type": kind}}


class _Completion(Open):
    n_probs: int = Field(0, ge=0, le=100)
    return_tokens: bool = False
    response_fields: list[Annotated[str, Field(max_length=256)]] = Field([], max_length=256)

    def text(self, **fields: Any) -> TextBody:
        given = self.rest | fields | ({"logprobs": self.n_probs} if self.n_probs else {})
        if isinstance(temperature := given.get("temperature"), int | float) and temperature < 0:
            given["temperature"] = 0
        return read(TextBody, given)


class _File(Lenient):
    filename: str = "tmp"
    text: str


class _Infill(_Completion):
    input_prefix: _Mixed
    input_suffix: _Mixed
    input_extra: list[_File] = []
    prompt: _Mixed = []


class _Tokenize(Body):
    content: str = either("content", "prompt", default=...)
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Body):
    tokens: list[int]


def _settings(sampling: Sampling) -> Json:
    named = {name: value for name, value in asdict(sampling).items() if name in OPTIONS}
    return named | {"seed": -1 if sampling.seed is None else sampling.seed, "samplers": sampling.stages}


class _Shape(Shape):
    def __init__(self, order: Order, request: _Completion) -> None:
        super().__init__(order)
        self._request, self._sent = request, [one.prompt_length for one in order.generations]
        firsts = order.generations[:: order.body.n]
        self._prompts = [order.service.tokenizer.decode(one.tokens, special=True) for one in firsts]
        self._broken: set[int] = set()
        """The choices that have a line break."""

    def chunks(self, index: int, piece: Piece) -> Iterable[Json]:
        has_unsent = piece.finish and self._sent[index] < len(self.order.generations[index].tokens)
        if piece.parts or piece.scores or has_unsent:
            yield self._chunk(index, piece, True)
        if piece.finish:
            yield self._last(index, Piece(finish=piece.finish))

    def whole(self, choices: Sequence[Piece]) -> Json | list[Json]:
        replies = [self._last(index, piece) for index, piece in enumerate(choices)]
        return replies if len(replies) > 1 else replies[0]

    def _chunk(self, index: int, piece: Piece, has_tokens: bool) -> Json:
        reply = self.order.generations[index]
        tokens = reply.tokens[self._sent[index] :] if has_tokens else []
        self._sent[index] += len(tokens)
        if "\n" in piece.text:
            self._broken.add(index)
        chunk = {"index": index, "content": piece.text, "tokens": tokens, "stop": False, "id_slot": -1}
        chunk |= {"tokens_predicted": reply.chosen, "tokens_evaluated": reply.prompt_length}
        scores = (
            {"completion_probabilities": self.logprobs(piece.scores, with_ids=True)} if piece.scores else {}
        )
        return chunk | scores

    def _last(self, index: int, piece: Piece) -> Json:
        reply, service, body = self.order.generations[index], self.order.service, self.order.body
        found, limits = reply.stops.found, {"n_predict": body.max_tokens, "stop": body.stop}
        last = self._chunk(index, piece, self._request.return_tokens) | {
            "stop": True,
            "model": self.model,
            "generation_settings": _settings(reply.rules.sampling) | limits | {"n_ctx": service.context},
            "prompt": self._prompts[index // body.n],
            "has_new_line": index in self._broken,
            "truncated": piece.finish == "length" and len(reply.tokens) > service.context,
            "stop_type": "word" if found else "limit" if piece.finish == "length" else "eos",
            "stopping_word": found or "",
            "tokens_cached": reply.reused,
            "timings": self.timings(index),
        }
        values = {path: reduce(_member, path.split("/"), last) for path in self._request.response_fields}
        return {path: value for path, value in values.items() if value is not _MISSING} if values else last


def _member(value: Any, name: str) -> Any:
    return value.get(name, _MISSING) if isinstance(value, dict) else _MISSING


def _complete(given: Json) -> Work:
    body = (request := read(_Completion, given)).text()
    return Work(body, lambda model, key: _Shape(model.service.complete(body, key), request), prompt="prompt")


def _infill(given: Json) -> Work:
    body = (request := read(_Infill, given)).text(prompt="")

    def answer(model: Loaded, key: str) -> Shape:
        service, files = model.service, [(file.filename, file.text) for file in request.input_extra]
        # Editors send all that they have, and leave it to the server to fit.
        room = prompt_room(service.context, body.max_tokens)
        prompt = service.infill([*request.input_prefix, *request.prompt], request.input_suffix, files, room)
        return _Shape(
            service.complete(body.model_copy(update={"prompt": [prompt], "suffix": ""}), key), request
        )

    return Work(body, answer)


def _apply_template(given: Json) -> Work:
    if (body := openai.chat_body(given)).images:
        raise unsupported("An image", "the prompt is given as text")

    def answer(model: Loaded, key: str) -> Json:
        text, tokenizer = model.service.conversation(body).render(), model.tokenizer
        if tokenizer.adds_bos and tokenizer.bos_id is not None:  # /completion adds it again
            text = text.removeprefix(tokenizer.vocabulary.tokens[tokenizer.bos_id])
        return {"prompt": text}

    return Work(body, answer)


def _tokenize(given: Json) -> Work:
    body = read(_Tokenize, given)

    def answer(model: Loaded, key: str) -> Json:
        ids = model.tokenizer.encode(body.content, body.add_special, body.parse_special)
        if not body.with_pieces:
            return {"tokens": ids}
        entries = {
            one: {"id": one, "piece": _piece(model.tokenizer.token_bytes(one, True))} for one in set(ids)
        }
        return {"tokens": [entries[token] for token in ids]}

    return Work(body, answer, None)


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _detokenize(given: Json) -> Work:
    body = read(_Detokenize, given)
    return Work(body, lambda model, key: {"content": model.tokenizer.decode(body.tokens, special=True)}, None)


def _embed(given: Json) -> Work:
    def reply(model: str, vectors: list[Any], tokens: int) -> list[Json]:
        return [{"index": index, "embedding": [vector]} for index, vector in enumerate(vectors)]

    return embedding(read(EmbeddingBody, given), reply)


def _props(given: Json) -> Query:
    def answer(pool: Pool) -> Json:
        card, config = (model := pool.find(given.get("model", ""))).card, pool.config
        flags = {name: value for name, value in config.defaults.items() if name in OPTIONS and name != "seed"}
        params = _settings(card.sampling.but(flags)) | {"n_predict": config.defaults.get("max_tokens", -1)}
        return {
            "default_generation_settings": {"n_ctx": model.context, "params": params},
            "total_slots": config.slots,
            "model_alias": card.name,
            "model_path": card.file_name,
            "chat_template": card.template,
            "modalities": {"vision": card.sees, "audio": False},
            **card.special_tokens,
            "build_info": f"quantkit {version('quantkit')}",
            "is_sleeping": not model.loaded,
        }

    return answer


def _slots(given: Json) -> Query:
    """Only how many are busy: the rest is other clients' business."""

    def answer(pool: Pool) -> list[Json]:
        model, slots = pool.find(given.get("model", "")), pool.config.slots
        busy = model.loaded.worker.open_jobs if model.loaded and model.loaded.worker else model.users
        if busy >= slots and given.get("fail_on_no_slot"):
            raise RequestError("No slot is free. Try again shortly.", status=503)
        return [{"id": slot, "n_ctx": model.context, "is_processing": slot < busy} for slot in range(slots)]

    return answer


def _load(given: Json) -> Work:
    return Work(read(Body, given), lambda model, key: {"success": True}, None)


def _unload(given: Json) -> Query:
    name = read(Body, given).model

    def answer(pool: Pool) -> Json:
        pool.dismiss(pool.find(name))
        return {"success": pool.config.idle_seconds is not None}

    return answer


DIALECT = Dialect(
    _error,
    {
        **dict.fromkeys(("/completion", "/completions"), _complete),
        **dict.fromkeys(("/embedding", "/embeddings"), _embed),
        "/infill": _infill,
        "/apply-template": _apply_template,
        "/tokenize": _tokenize,
        "/detokenize": _detokenize,
        "/models/load": _load,
        "/models/unload": _unload,
    },
    {"/props": _props, "/slots": _slots},
)
