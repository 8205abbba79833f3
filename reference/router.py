"""The choice of experts, which every backend takes as it is stated here."""

from dataclasses import dataclass

LEAST_SUM = 2.0**-14


@dataclass(frozen=True)
class Router:
    """How a row's logits choose its experts.

    Probabilities are the softmax or sigmoid of the logits, and scores are those plus a bias. Groups are runs
    of experts, ranked by the sum of their two best scores. The `used` best scores in the `groups_used` best
    groups win; ties go to the lower index. An expert's weight is its probability, divided by the winners' sum
    (at least LEAST_SUM) if `normalise`, times `scale`.
    """

    experts: int
    used: int
    sigmoid: bool = False
    groups: int = 1
    groups_used: int = 1
    normalise: bool = False
    scale: float = 1.0
    groups_by_best: bool = False
    """Groups are ranked by their best score alone."""
    given: bool = False
    """The logits are the probabilities already."""
