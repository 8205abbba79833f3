"""What is kept of the teacher's logits, and the KL divergence from that."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit.quantizer.encoders import Floats
from quantkit.reference.operations import softmax

TOP_TOKENS = 128
_TINY = 1e-30


@dataclass(frozen=True)
class Targets:
    """For each row, the likeliest tokens. All others count as one, whose probability comes last."""

    tokens: NDArray[np.int32]
    probabilities: Floats

    @classmethod
    def of(cls, logits: Floats) -> "Targets":
        count = min(TOP_TOKENS, logits.shape[1] - 1)
        tokens = np.array([np.argpartition(row, -count)[-count:].astype(np.int32) for row in logits])
        return cls(tokens, _merged(softmax(logits), tokens))

    def __getitem__(self, index: int | slice) -> "Targets":
        return Targets(self.tokens[index], self.probabilities[index])

    def compare(self, logits: Floats) -> tuple[Floats, Floats]:
        """Each row's divergence, and its gradient with respect to the logits."""
        gradient = softmax(logits)
        wanted, own = self.probabilities, _merged(gradient, self.tokens)
        gradient *= 1 - wanted[:, -1:] / own[:, -1:]
        np.put_along_axis(gradient, self.tokens, (own - wanted)[:, :-1], axis=1)
        return (wanted * np.log(wanted / own)).sum(axis=1), gradient


def _merged(probabilities: Floats, tokens: NDArray[np.int32]) -> Floats:
    """Those of the tokens, which it sets to zero, and the sum of the rest."""
    top = np.take_along_axis(probabilities, tokens, axis=1)
    np.put_along_axis(probabilities, tokens, 0, axis=1)
    return np.maximum(np.hstack([top, probabilities.sum(axis=1, keepdims=True)]), _TINY)
