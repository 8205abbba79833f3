"""DRY, "don't repeat yourself": finds the tokens that would lengthen a repeat of earlier text."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

_LONGEST_EXCESS = 160  # at the usual base, the penalty has left float32's range by then


class Repeats:
    """No repeat reaches back across one of the `breakers`. `spell` gives a token's bytes."""

    def __init__(
        self, allowed: int, window: int, breakers: Sequence[str], spell: Callable[[int], bytes]
    ) -> None:
        self._allowed, self._window, self._spell = allowed, window, lru_cache(4096)(spell)
        self._breakers = [breaker.encode(errors="replace") for breaker in breakers if breaker]
        self._longest_breaker = max(map(len, self._breakers), default=0)

    def excesses(self, history: Sequence[int]) -> dict[int, int]:
        """For each such token, by how many tokens the repeat before it is longer than allowed."""
        tokens = np.array(history if self._window < 0 else history[-self._window :], np.intp)
        if len(tokens) <= self._allowed:
            return {}
        found: dict[int, int] = {}
        followers = np.arange(1, len(tokens))  # of the places where the last `length` tokens stood before
        for length in range(self._allowed + _LONGEST_EXCESS + 1):
            if length >= self._allowed:
                found |= dict.fromkeys(tokens[followers].tolist(), length - self._allowed)
            followers = followers[followers > length]
            if followers.size:
                followers = followers[tokens[followers - 1 - length] == tokens[-1 - length]]
            if not followers.size or self._ends_a_breaker(tokens[: len(tokens) - length]):
                break
        return {token: excess for token, excess in found.items() if not self._ends_a_breaker([token])}

    def _ends_a_breaker(self, tokens: Sequence[int] | np.typing.NDArray[np.intp]) -> bool:
        """Whether one ends in the last of the tokens."""
        *earlier, last = (self._spell(int(token)) for token in tokens[-1 - self._longest_breaker :])
        before = b"".join(earlier)
        return any(one in before[max(len(before) + 1 - len(one), 0) :] + last for one in self._breakers)
