"""One sequence's part in a batch."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from quantkit.reference.shortlists import Request, Shortlist
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.generate.stream import Stream


class Job(ABC):
    def __init__(
        self, tokens: list[int], wanted: int, *, tenant: Hashable = "", marks: Sequence[int] = ()
    ) -> None:
        self.tokens, self.prompt_length = tokens, len(tokens)
        self.wanted = wanted
        """The position whose logits it takes next."""
        self.tenant = tenant
        """Only jobs of one tenant share their pages and snapshots. With None it shares none."""
        self.marks = marks
        """See `CacheManager.begin`."""
        self.reused: int | None = None
        """How many tokens the cache had when its turn first came."""
        self.is_over = False
        """Any thread may set this, to cancel it."""
        self.sampling: Sampling | None = None
        """With it, tokens may be drafted for the job, up to `final_length`."""
        self.final_length = 0
        self.stream: Stream | None = None

    def start(self, reused: int) -> None:
        self.reused = reused

    @abstractmethod
    def take(self, logits: Floats) -> None:
        """If they are the last token's, it must add a token or set `is_over`."""

    def request(self, width: int, draft: list[int]) -> Request | None:
        """What would do in place of the logits after its tokens and these. By default nothing would."""
        return None

    def take_shortlist(self, shortlist: Shortlist) -> None:
        """In place of `take`, where a GPU has answered its request."""
        raise NotImplementedError

    @abstractmethod
    def fail(self, error: Exception) -> None: ...
