"""One reply's guesses, and how often those of each kind have been right."""

from collections.abc import Hashable
from typing import NamedTuple

from quantkit.runtime.cache.sequences import Running
from quantkit.runtime.generate.lookup import Lookup

_MEMORY = 0.95
_PRIOR_WEIGHT = 3


class Guess(NamedTuple):
    token: int
    kind: Hashable
    """Guesses of one kind are about as likely to be right."""
    prior: float


class Stream:
    def __init__(
        self, tokens: list[int], most: int, tenant: Hashable, temperature: float, *, looks_up: bool
    ) -> None:
        self.tokens, self.most, self.tenant = tokens, most, tenant
        self.usual_chance = 0.85 / (1 + 0.3 * temperature * temperature)
        """That a network guesses right, until the reply shows otherwise. Sampling strays from any guess."""
        self.sequence: Running | None = None
        """Its pages, for a draft head."""
        self.drafted = self.accepted = 0
        self.idle = 0.0
        """The seconds of its steps since a network last guessed for it."""
        self.is_read = False
        """Whether the network has been through its prompt."""
        self._lookup = Lookup(tokens) if looks_up else None
        self._tallies: dict[Hashable, tuple[float, float]] = {}
        self._open: list[tuple[int, list[Guess], Hashable]] = []

    def chance(self, kind: Hashable, prior: float) -> float:
        """If the guesses before it are right."""
        right, tried = self._tallies.get(kind, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * prior) / (tried + _PRIOR_WEIGHT)

    def chances(self, guesses: list[Guess]) -> list[float]:
        """For each, that it and all before it are right."""
        chance = 1.0
        return [chance := chance * self.chance(guess.kind, guess.prior) for guess in guesses]

    def looked_up(self, most: int) -> list[Guess]:
        """A longer match is likelier to go on, and each right guess lengthens it."""
        matched, tokens = self._lookup.continuation(most) if self._lookup else (0, [])
        guesses = [
            Guess(token, min(length, 32).bit_length(), length / (length + 6))
            for length, token in enumerate(tokens, matched)
        ]
        self.watch(guesses)
        return guesses

    def watch(self, guesses: list[Guess], family: Hashable = None) -> None:
        """The reply will show whether they were right, whether or not a step tries them."""
        if guesses:
            self._open.append((len(self.tokens), guesses, family))

    def learn(self) -> None:
        for start, guesses, family in self._open:
            for guess, token in zip(guesses, self.tokens[start:], strict=False):
                for kind in (guess.kind, family):
                    right, tried = self._tallies.get(kind, (0.0, 0.0))
                    self._tallies[kind] = _MEMORY * right + (guess.token == token), _MEMORY * tried + 1
                if guess.token != token:
                    break
        self._open.clear()
