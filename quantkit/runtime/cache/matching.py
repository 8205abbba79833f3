"""From which position can some tokens resume?"""

from collections.abc import Sequence
from typing import NamedTuple

from quantkit.runtime.cache.pages import Page, common_length
from quantkit.runtime.cache.snapshots import Snapshot
from quantkit.runtime.cache.step import PAGE, pages_for
from quantkit.runtime.cache.windows import WindowPool


class Match(NamedTuple):
    """What the cache has of some tokens."""

    length: int
    """They can resume from here."""
    pages: list[Page]
    """Those that hold the tokens before, the last perhaps among others."""
    snapshot: Snapshot | None = None
    branch: int = 0
    """Up to here an earlier sequence had the same pages, whether or not it left a snapshot."""


def common_pages(
    path: list[Page], tokens: Sequence[int], most: int, windows: WindowPool | None, *, anywhere: bool
) -> Match:
    """`path` starts with the root. Unless `anywhere`, a match ends only where a page, prompt or reply did."""
    start = (len(path) - 1) * PAGE
    rest, best = tuple(tokens[start : start + PAGE]), (0, path[0])
    for page in path[-1].children.values():
        common = common_length(page.tokens, rest)
        usable = common if anywhere else max((end for end in page.ends if end <= common), default=0)
        if usable > best[0] and (not windows or page in windows):
            best = usable, page
    length, pages = min(start + best[0], most), [*path[1:], best[1]]
    if windows:
        length = windows.latest(pages, length)
    return Match(length, pages[: pages_for(length)], None, min(start, len(tokens) - 1))


def latest_snapshot(path: list[Page], tokens: Sequence[int], most: int, windows: WindowPool | None) -> Match:
    """Of recurrent state. It may be in a page that leaves the path, if it comes early enough."""
    branch = min((len(path) - 1) * PAGE, len(tokens) - 1)
    for depth in reversed(range(min(len(path), pages_for(most)))):
        start = depth * PAGE
        own = tuple(tokens[start : min(start + PAGE, most)])
        found = {
            position: page
            for page in path[depth].children.values()
            for position in page.snapshots
            if page.tokens[: position - start] == own[: position - start]
            if not windows or windows.latest([*path[1 : depth + 1], page], position) == position
        }
        if length := max(found, default=0):
            return Match(
                length, [*path[1 : depth + 1], found[length]], found[length].snapshots[length], branch
            )
    return Match(0, [], None, branch)
