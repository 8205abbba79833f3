"""Holds back what the library logs."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_LOG = logging.getLogger("quantkit")


def no_notices() -> AbstractContextManager[None]:
    """For a rehearsal of work that will give them again. Other threads are still heard."""
    thread = threading.get_ident()
    return _only(lambda record: record.thread != thread)


def each_notice_once() -> AbstractContextManager[None]:
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    return _only(is_new)


@contextmanager
def _only(is_wanted: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    _LOG.filters.insert(0, is_wanted)  # or an outer `each_notice_once` would count what is held back
    try:
        yield
    finally:
        _LOG.removeFilter(is_wanted)
