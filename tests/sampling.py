"""Keeps a bare `pytest` short. docs/development.md says what runs the rest."""

import pytest


def sampled(*values, keep, rest=pytest.mark.slow, **options):
    """A case for `parametrize`, which has the mark `rest` unless it is to be kept."""
    return pytest.param(*values, marks=() if keep else rest, **options)


def only(kept, values):
    """Cases of one value each, which are slow unless among `kept`."""
    assert set(kept) <= set(values)
    return [sampled(value, keep=value in kept) for value in values]
