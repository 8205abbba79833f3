"""llama.cpp's `infill` sampler, which ends a code completion as soon as the model is in doubt."""

from collections.abc import Callable, Collection, Mapping

_LEAST = 0.2
MOST_CANDIDATES = 256


def confident(
    probabilities: Mapping[int, float], count: int, ends: Collection[int], spell: Callable[[int], bytes]
) -> list[int]:
    """Those to keep of the likeliest tokens, which come first, of `count` in all. With none it should end."""
    endings = [token for token in probabilities if token in ends]
    ending = sum(probabilities[token] for token in endings)
    if 3 * count * ending > 1 - ending:
        return endings
    # Tokens of which one begins the other are one opinion.
    votes = {token: share for token, share in probabilities.items() if token not in ends}
    texts = {token: spell(token) for token in votes}
    for short in list(votes):
        for long in [other for other in votes if other != short and texts[other].startswith(texts[short])]:
            if short in votes and texts[short]:
                winner, loser = (long, short) if votes[long] > votes[short] else (short, long)
                votes[winner] += votes.pop(loser)
    if not (votes := {token: share for token, share in votes.items() if share >= _LEAST}):
        return []
    least = (sum(votes.values()) + ending) / (len(votes) + 1)
    return endings + [token for token, share in votes.items() if share >= least]
