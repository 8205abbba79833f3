"""OpenAI's embeddings, and reranking as Jina, Cohere and Text Embeddings Inference spell it."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from quantkit.serve.bodies import Body, either
from quantkit.serve.dialects.dialect import Computation, Dialect, Work
from quantkit.serve.dialects.openai import error_of
from quantkit.serve.loaded import Loaded
from quantkit.serve.reading import Json, read
from quantkit.serve.refusals import RequestError

_MOST_NUMBERS = 1 << 24


def _texts(value: Any) -> Any:
    is_one = not isinstance(value, list) or (value and isinstance(value[0], int))
    return [value] if is_one else value


def _text(value: Any) -> Any:
    return value["text"] if isinstance(value, dict) and "text" in value and not value.get("image") else value


class EmbeddingBody(Body):
    input: Annotated[list[str | list[int]], BeforeValidator(_texts)] = either("input", "content", default=...)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: bool = False
    embd_normalize: Literal[-1, 2] = 2
    """llama-server's: none, or Euclidean."""


class _RerankBody(Body):
    query: Annotated[str, BeforeValidator(_text)]
    documents: list[Annotated[str, BeforeValidator(_text)]] = either("documents", "texts", default=...)
    top_n: int | None = either("top_n", "top_k", ge=0)
    return_documents: bool = either("return_documents", "return_text", default=False)
    raw_scores: bool = False
    truncate: bool = False


def embedding(body: EmbeddingBody, reply: Callable[[str, list[Any], int], Any]) -> Work:
    """`reply` is given the model's name, the vectors and the number of tokens."""

    def answer(model: Loaded, key: str) -> Computation:
        embedder, name = model.embedder, model.name
        if len(body.input) > (most := _MOST_NUMBERS // embedder.width):
            raise RequestError(f"The request has {len(body.input):,} texts. Send {most:,} at most.", "input")
        passages = embedder.tokenize(body.input, body.truncate)

        def compute(progress: Callable[[int, int], None]) -> Any:
            vectors = embedder.vectors(passages, body.embd_normalize == 2, body.dimensions, progress)
            if body.encoding_format == "float":
                return reply(name, vectors.tolist(), sum(map(len, passages)))
            encoded = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
            return reply(name, encoded, sum(map(len, passages)))

        return compute

    return Work(body, answer, "embed")


def _listed(model: str, tokens: int, **fields: Any) -> Json:
    return {
        "object": "list",
        "model": model,
        **fields,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _embed(given: Json) -> Work:
    def reply(model: str, vectors: list[Any], tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)
        ]
        return _listed(model, tokens, data=data)

    return embedding(read(EmbeddingBody, given), reply)


def _rerank(given: Json) -> Work:
    body, is_tei = read(_RerankBody, given), given.get("documents") is None

    def result(index: int, score: float) -> Json:
        text = {"text": body.documents[index]} if body.return_documents else {}
        if is_tei:
            return {"index": index, "score": score, **text}
        return {"index": index, "relevance_score": score, **({"document": text} if text else {})}

    def answer(model: Loaded, key: str) -> Computation:
        embedder, name = model.embedder, model.name
        if (size := len(body.query) * len(body.documents)) > _MOST_NUMBERS:
            message = f"The query is read once for each document, {size:,} characters in all. Send fewer."
            raise RequestError(message, "documents")
        pairs = embedder.tokenize_pairs(body.query, body.documents, body.truncate)

        def compute(progress: Callable[[int, int], None]) -> Any:
            logits = embedder.scores(pairs, progress).astype(np.float64)
            scores = logits if body.raw_scores else np.exp(-np.logaddexp(0, -logits))
            best = np.argsort(-logits, kind="stable")[: body.top_n or None].tolist()
            results = [result(index, float(scores[index])) for index in best]
            return results if is_tei else _listed(name, sum(map(len, pairs)), results=results)

        return compute

    return Work(body, answer, "rerank")


DIALECT = Dialect(
    error_of,
    {
        "/v1/embeddings": _embed,
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"), _rerank),
    },
)
