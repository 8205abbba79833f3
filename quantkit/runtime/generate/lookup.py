"""Guesses the next tokens by prompt lookup: where the text ended this way before, it may go on the same."""

from itertools import takewhile

_SHORTEST_MATCH = 2
_LONGEST_MATCH = 32
_PLACES_TRIED = 8


class Lookup:
    """Follows a list that is only ever appended to."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._followers: dict[tuple[int, ...], list[int]] = {}
        """For each short run of tokens, the places that come after it."""
        self._indexed = _SHORTEST_MATCH

    def continuation(self, most: int) -> tuple[int, list[int]]:
        """The length of the longest match with the text's end, and what followed it."""
        tokens = self._tokens
        for place in range(self._indexed, len(tokens)):
            self._followers.setdefault(self._run_before(place), []).append(place)
            self._indexed = place + 1
        places = self._followers.get(self._run_before(len(tokens)), [])[-_PLACES_TRIED:]
        if not places:
            return 0, []
        matched, start = max((self._match(place), place) for place in places)
        # A match may reach the end of the text, which then repeats with that period.
        guesses = (tokens[start + ahead % (len(tokens) - start)] for ahead in range(most))
        return matched, list(takewhile(lambda token: token >= 0, guesses))  # a reply has no image

    def _run_before(self, place: int) -> tuple[int, ...]:
        return tuple(self._tokens[max(place - _SHORTEST_MATCH, 0) : place])

    def _match(self, place: int) -> int:
        """How many tokens before `place` are the same as the last ones."""
        tokens, longest = self._tokens, min(place, _LONGEST_MATCH)
        return next(
            (back for back in range(longest) if tokens[place - 1 - back] != tokens[-1 - back]), longest
        )
