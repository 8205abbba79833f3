"""Logits that a step leaves on a GPU, in place of waiting for them and copying them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.reference.shortlists import Request, Shortlist

Candidates: TypeAlias = NDArray[np.float32] | Shortlist
"""What a token is chosen from: a row of logits, or its best few."""


class CardLogits(Protocol):
    """They last until the model's next step is queued. Shortlists that were asked for before outlast that."""

    rows: int
    width: int
    may_feed: bool
    """Whether the shortlists' tokens can be those of a step of as many rows, without coming to the host."""

    def fetch(self, rows: slice) -> NDArray[np.float32]: ...

    def ask(self, requests: Sequence[Request | None]) -> None:
        """One for each row, and not all None. It does not wait."""

    def shortlists(self) -> list[Shortlist | None]: ...


@dataclass
class Handover:
    """Goes with a step. A device that leaves the logits here gives no rows of them."""

    earlier: CardLogits | None = None
    """The step's tokens are stand-ins for those of these shortlists."""
    logits: CardLogits | None = None

    def fed_tokens(self) -> list[list[int]]:
        """Waits for the earlier step alone."""
        assert self.earlier
        assert self.logits, "the step must run where the earlier one did"
        return [[each.token] for each in self.earlier.shortlists() if each]
