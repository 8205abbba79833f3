"""Queues a step before the one before it is read, so that a GPU does not wait for the host.

The tokens of that step are those that the card chose. To the cache they are drafts: the host has the last
word, and takes back any that it does not choose too.
"""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.cache.handover import Candidates, CardLogits, Handover
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.devices.device import Floats


def has_room_ahead(cache: CacheManager, names: Collection[Hashable], *, may_leave_page: bool) -> bool:
    """Each sequence needs a second slot for its state, and most of the spare ones are left to snapshots."""
    lacking = sum(cache.lacking(name, len(cache.tokens(name)) + 1) for name in names)
    has_pages = not lacking or (may_leave_page and lacking <= cache.available_pages)
    return has_pages and ((spare := cache.spare_slots) is None or 2 * len(names) <= spare)


def shortlists_of(
    logits: CardLogits, requests: Sequence[Request | None], cache: CacheManager, ahead: Collection[Hashable]
) -> tuple[list[Shortlist | None], CardLogits | None]:
    """With the logits of the next step, if it has been queued for the sequences `ahead`: one for each row."""
    logits.ask(requests)
    handover = Handover(earlier=logits)
    if len(ahead) == logits.rows and all(each and (each.length == 1 or each.draw) for each in requests):
        cache.run({name: [0] for name in ahead}, range(len(ahead)), dict.fromkeys(ahead, 1), handover)
    return logits.shortlists(), handover.logits


def check_candidates(
    row: Candidates, cache: CacheManager, name: Hashable, check_logits: Callable[[Floats], None]
) -> None:
    """The cache has not seen logits that stayed on a card, so it is told of bad ones."""
    if not (row.is_finite if isinstance(row, Shortlist) else np.isfinite(row).all()):
        cache.distrust(name)
        check_logits(np.full(1, np.nan, np.float32))
