"""A chat on disk is a JSON object with `messages`, as the body of an OpenAI request has them."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path

from quantkit.errors import FormatError, StorageError
from quantkit.files import atomic_path, read_text
from quantkit.serve.bodies import ChatBody
from quantkit.serve.reading import Json, read
from quantkit.serve.refusals import RequestError

_MOST_BYTES = 256 << 20
_REMEDY = "Give a file that /save wrote."


def question(text: str, images: Sequence[bytes] = ()) -> Json:
    urls = [f"data:image/*;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def save_chat(path: Path, messages: Sequence[Json]) -> None:
    """A new file is for its owner alone."""
    text = json.dumps({"messages": messages}, ensure_ascii=False, indent=1) + "\n"
    with atomic_path(path) as partial:
        partial.touch(0o600)
        partial.write_bytes(text.encode(errors="backslashreplace"))


def load_chat(path: Path) -> list[Json]:
    """A bare list of messages will do too."""
    if not os.path.isfile(path):
        raise StorageError(f"There is no file {path}. {_REMEDY}")
    if path.stat().st_size > _MOST_BYTES:
        raise FormatError(f"{path} has more than {_MOST_BYTES >> 20} MiB, so it is no chat. {_REMEDY}")
    try:
        given = json.loads(read_text(path))
        messages: list[Json] = given.get("messages") if isinstance(given, dict) else given  # type: ignore[assignment]
        read(ChatBody, {"messages": messages})
    except (ValueError, RecursionError, RequestError) as error:
        raise FormatError(f"{path} is not a chat: {str(error).rstrip('.')}. {_REMEDY}") from None
    return messages
