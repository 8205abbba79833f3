"""Finds the images among the parts of messages, and makes them ready for a chat template."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from quantkit.errors import ContextFullError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.text.images import ImagePart
from quantkit.text.messages import Message

if TYPE_CHECKING:
    from PIL.Image import Image

_SOURCES = ("image_url", "image", "url", "path")


class _Vision(Protocol):
    def part(self, picture: "Image") -> ImagePart: ...


class _Engine(Protocol):
    file: GGUFFile
    context: int
    why_no_images: str

    @property
    def vision(self) -> _Vision | None: ...


def with_images(messages: Sequence[Message], engine: _Engine, *, paths: bool = False) -> Sequence[Message]:
    """The messages for `ChatTemplate.encode`, whose prompt the engine and the batch then take as any other.

    A part is {"type": "image", "image": SOURCE} or {"type": "image_url", "image_url": {"url": SOURCE}}. A
    SOURCE is bytes, a data: URL, a Pillow image or, only with `paths`, a file's path.
    """
    if not isinstance(messages, Sequence) or not any(_is_image(p) for one in messages for p in _parts(one)):
        return messages
    from quantkit.vision.pictures import read_picture

    count = 0

    def prepared(part: Mapping[str, Any], name: str) -> ImagePart:
        nonlocal count
        if not engine.vision:
            raise UnsupportedError(f"{engine.file.path} cannot take images. {engine.why_no_images}")
        source = next((part[key] for key in _SOURCES if key in part), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        image = engine.vision.part(read_picture(source, name, paths=paths))
        if (count := count + sum(map(len, image.runs))) > engine.context:
            raise ContextFullError(
                f"The images take at least {count:,} tokens, but the context holds {engine.context:,}. "
                "Give fewer, lower --image-max-tokens, or use a larger context (-c)."
            )
        return image

    def content(message: Message, name: str) -> list[object]:
        return [
            prepared(p, f"{name}.content[{n}]") if _is_image(p) else p for n, p in enumerate(_parts(message))
        ]

    return [
        {**message, "content": content(message, f"messages[{index}]")} if _parts(message) else message
        for index, message in enumerate(messages)
    ]


def _parts(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image", "image_url")
