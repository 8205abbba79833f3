"""An image in a conversation: how it goes through a chat template, and what then takes its place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MARKERS = (
    *("<image>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<|image|>", "<|image>", "<image|>", "<|image_pad|>"),
)
"""A message cannot spell these, even where a file does not mark them as control tokens."""


@dataclass(frozen=True)
class ImagePart:
    """A part of a message's content."""

    placeholder: str
    """What the model's template writes for an image."""
    inline: str
    """The placeholder, with whatever the template writes around it."""
    texts: Sequence[str]
    """What replaces the placeholder before, between and after the runs."""
    runs: Sequence[Sequence[int]]
    """The tokens of each tile."""


def images_in(messages: Sequence[Mapping[str, Any]]) -> list[ImagePart]:
    return [part for message in messages for part in _parts(message) if isinstance(part, ImagePart)]


def for_template(message: dict[str, Any], *, as_parts: bool) -> dict[str, Any]:
    """Templates take parts only from the user, if at all. Elsewhere, an image is spelled out in the text."""
    if not (parts := _parts(message)):
        return message
    if as_parts and message["role"] == "user":
        return {**message, "content": [{"type": "image"} if isinstance(p, ImagePart) else p for p in parts]}
    return {**message, "content": "".join(p.inline if isinstance(p, ImagePart) else p["text"] for p in parts)}


def expanded(rendered: str, images: Sequence[ImagePart]) -> tuple[list[str], list[Sequence[int]]]:
    """The texts of a prompt, and the runs of tokens between them. Each image has a placeholder in it."""
    first, *rest = rendered.split(images[0].placeholder) if images else [rendered]
    texts = [first]
    for image, following in zip(images, rest, strict=True):
        texts[-1] += image.texts[0]
        texts += [*image.texts[1:-1], image.texts[-1] + following]
    return texts, [run for image in images for run in image.runs]


def _parts(message: Mapping[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []
