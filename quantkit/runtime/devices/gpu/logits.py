"""A step's logits while they are on the GPU."""

from collections.abc import Sequence

from quantkit.kernels.cuda.shortlist import Shortlister
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Rows
from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.devices.gpu.taps import fetch


class GpuLogits:
    """See `CardLogits`."""

    def __init__(
        self, gpu: Gpu, shortlister: Shortlister, floats: Rows, rows: int, width: int, *, may_feed: bool
    ) -> None:
        self._gpu, self._shortlister, self._floats = gpu, shortlister, floats
        self.rows, self.width, self.may_feed = rows, width, may_feed
        self.is_overwritten = False
        self._shortlists: list[Shortlist | None] | None = None

    def fetch(self, rows: slice) -> Floats:
        assert not self.is_overwritten
        return fetch(self._gpu, self._floats.from_row(rows.start), rows.stop - rows.start, self.width)

    def ask(self, requests: Sequence[Request | None]) -> None:
        assert not self.is_overwritten
        assert len(requests) == self.rows
        self._shortlister.ask(self._floats, self.width, requests)

    def shortlists(self) -> list[Shortlist | None]:
        if self._shortlists is None:
            self._shortlists = self._shortlister.answers()
        return self._shortlists
