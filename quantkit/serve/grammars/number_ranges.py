"""The numbers between two bounds of any length, as a terminal of llguidance's Lark."""

from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

_FRACTION = r"(\.[0-9]+)?"


class Bound(NamedTuple):
    value: Decimal
    is_lower: bool
    is_inclusive: bool

    def allows(self, number: Decimal) -> bool:
        return self.is_inclusive if number == self.value else (number > self.value) == self.is_lower


def range_terminal(bounds: Iterable[Bound], *, whole: bool) -> str:
    """Without exponents."""
    terms = [f"/-?(0|[1-9][0-9]*){'' if whole else _FRACTION}/", r"~/-0(\.0*)?/"]
    for value, is_lower, is_inclusive in bounds:
        allows_further = is_lower == (value >= 0)
        further = _further_from_zero(value, or_equal=is_inclusive == allows_further)
        terms.append(further if allows_further else f"~{further}")
    return " & ".join(terms)


def _further_from_zero(value: Decimal, *, or_equal: bool) -> str:
    """On the same side of it."""
    whole, _, fraction = f"{value.copy_abs():f}".partition(".")
    fraction = fraction.rstrip("0")
    choices = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}", rf"{whole}\.{fraction}0*[1-9][0-9]*"]
    choices += [f"{start}[0-9]{{{left}}}{_FRACTION}" for start, left in _larger_starts(whole)]
    choices += [rf"{whole}\.{start}[0-9]*" for start, _ in _larger_starts(fraction)]
    if or_equal:
        choices.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return f"/{'-' * (value < 0)}({'|'.join(choices)})/"


def _larger_starts(digits: str) -> list[tuple[str, int]]:
    """For each digit that can be raised, a pattern up to it, and the number of digits after it."""
    return [
        (f"{digits[:index]}[{int(digit) + 1}-9]", len(digits) - index - 1)
        for index, digit in enumerate(digits)
        if digit != "9"
    ]
