"""Finds markers, such as stop strings, in a text that is still growing."""

from collections.abc import Sequence


def cut(text: str, markers: Sequence[str]) -> tuple[str, str | None, str]:
    """The text before the first marker, the marker, and the rest.

    With no marker, the rest is the end of the text that may yet become one.
    """
    if found := [(text.find(marker), marker) for marker in markers if marker in text]:
        start, marker = min(found)
        return text[:start], marker, text[start + len(marker) :]
    for start in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return text[:start], None, text[start:]
    return text, None, ""
