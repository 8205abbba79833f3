"""The prompts that come with quantkit, and which of them each chunk gets."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import count
from typing import Any

import yaml

from quantkit.quantizer.texts.conversations import Conversation

FILES = tuple(files(__package__) / name for name in ("openings.yaml", "chats.yaml"))
# Chunks take their kinds in this order, over and over, so that any few of them are a mix.
_KINDS = (
    *("encyclopedia", "conversation", "source", "prose", "reasoning", "source", "foreign", "tools"),
    *("prose", "coding", "encyclopedia", "conversation", "source", "languages", "data", "documents"),
)
_SHORT_KINDS = ("foreign", "languages", "data")
"""Many short passages cover more languages and formats than a few long ones."""
_USUAL_ROUNDS = 4
_HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class Chat:
    opening: Conversation
    turns: list[str]
    """All that the user says. The first is in the opening too."""


Prompt = str | Chat
"""A string is the opening of a document."""


@cache
def _shipped(held_out: bool) -> dict[str, list[Prompt]]:
    kinds = {kind: own for file in FILES for kind, own in yaml.safe_load(file.read_bytes()).items()}
    return {
        kind: [_prompt(one) for n, one in enumerate(own, 1) if (n % _HELD_OUT_EVERY == 0) == held_out]
        for kind, own in kinds.items()
    }


def _prompt(entry: Any) -> Prompt:
    if isinstance(entry, str):
        return entry
    entry = entry if isinstance(entry, dict) else {"turns": entry}
    messages = [{"role": "system", "content": entry["system"]}] if "system" in entry else []
    messages.append({"role": "user", "content": entry["turns"][0]})
    if "call" in entry:
        name, call_id = entry["tools"][0]["name"], "k3Vq81xZp"  # Mistral's templates want nine characters
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": entry["call"]}}
        messages += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": name, "tool_call_id": call_id, "content": entry["result"]},
        ]
    return Chat(Conversation(messages, [_tool(**tool) for tool in entry.get("tools", ())]), entry["turns"])


def _tool(name: str, description: str, parameters: dict[str, str]) -> dict[str, Any]:
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def prompts_for(chunk: int, held_out: bool) -> Iterator[Prompt]:
    """Without end, all of one kind. The usual number of chunks start with different ones."""
    rounds, place = divmod(chunk, len(_KINDS))
    kind = _KINDS[place]
    own, share = _shipped(held_out)[kind], _KINDS.count(kind)
    first = rounds * share + _KINDS[:place].count(kind)
    for ahead in count(0, share * (1 if held_out else _USUAL_ROUNDS)):
        laps = ahead // len(own)  # or a stride that divides the list would bring the same few back
        yield own[(first + ahead + laps) % len(own)]


def passage_length(chunk: int) -> int | None:
    """After so many tokens, a document or a reply ends with its line. None lets it run its course."""
    rounds, place = divmod(chunk, len(_KINDS))
    if _KINDS[place] in _SHORT_KINDS:
        return 80
    return 128 if (rounds + place // 2) % 2 else None


def all_prompts(held_out: bool) -> list[str]:
    """As plain texts, for a model that cannot write."""
    return ["\n".join(texts_of(prompt)) for own in _shipped(held_out).values() for prompt in own]


def texts_of(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else prompt.turns
