"""What Ollama's API says of the server's models."""

import time
from collections.abc import Mapping
from datetime import datetime, timezone

from quantkit.serve.bodies import either
from quantkit.serve.catalog import Card
from quantkit.serve.dialects.dialect import Query, Translation
from quantkit.serve.pool import Model, Pool
from quantkit.serve.reading import Json, Lenient, read

_VERSION = "0.13.0"  # of Ollama, by which clients choose their features
_FOR_GOOD = 100 * 365 * 86400


class _Named(Lenient):
    model: str = either("model", "name", default="")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


def _facts(card: Card) -> Json:
    family, count = card.metadata["general.architecture"], card.parameters
    size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M"
    abilities = {
        "completion": card.task == "generate",
        "tools": card.task == "generate" and bool(card.template),
        "thinking": card.task == "generate" and card.thinks,
        "insert": card.task == "generate" and card.infills,
        "vision": card.sees,
        "embedding": card.task == "embed",
    }
    return {
        "modified_at": timestamp(card.modified),
        "capabilities": [name for name, has in abilities.items() if has],
        "details": {
            "parent_model": "",
            "format": "gguf",
            "family": family,
            "families": [family],
            "parameter_size": size,
            "quantization_level": card.recipe,
        },
    }


def _entry(card: Card, name: str) -> Json:
    return {"name": name, "model": name, "size": card.size, "digest": card.digest, **_facts(card)}


def _tags(pool: Pool) -> Json:
    return {"models": [_entry(model.card, name) for model in pool.offered for name in model.card.names]}


def _running(pool: Pool) -> Json:
    def entry(model: Model) -> Json:
        until = timestamp(time.time() + min(model.seconds_left, _FOR_GOOD))
        return _entry(model.card, model.card.name) | {"expires_at": until, "context_length": model.context}

    return {"models": [entry(model) for model in pool.models if model.loaded]}


def _show(given: Json) -> Query:
    name = read(_Named, given).model

    def answer(pool: Pool) -> Json:
        card = (model := pool.find(name)).card
        info = {key: value for key, value in card.metadata.items() if "chat_template" not in key}
        # Clients size their prompts by this key, so it holds what can be used.
        info[f"{info['general.architecture']}.context_length"] = model.context
        info["general.parameter_count"] = card.parameters
        texts = {"modelfile": "", "parameters": f"num_ctx {model.context}", "template": card.template}
        return {**texts, "model_info": info, **_facts(card)}

    return answer


def _pull(given: Json) -> Query:
    """Apps pull a model to make sure of it. This succeeds if it is there, and never downloads."""
    name = read(_Named, given).model
    return lambda pool: pool.named(name) and {"status": "success"}


POSTS: Mapping[str, Translation] = {"/api/show": _show, "/api/pull": _pull}
GETS: Mapping[str, Translation] = {
    "/api/tags": lambda given: _tags,
    "/api/ps": lambda given: _running,
    "/api/version": lambda given: lambda pool: {"version": _VERSION},
}
