"""Lets a caller follow the tokenizing of a long text, and end it by raising."""

from collections.abc import Callable
from contextvars import ContextVar

WATCHER: ContextVar[Callable[[int, str], None] | None] = ContextVar("watcher", default=None)
"""Called often, with a number of tokens that are made and a part of the text that is still to come."""
