"""All of a step reaches the later ranks."""

from dataclasses import fields, replace

import numpy as np
import pytest
import safetensors.numpy

from quantkit.runtime.cache.step import Span, step_of
from quantkit.runtime.distributed.messages import message_of, step_in


def test_a_step_arrives_with_the_ends_of_its_histories():
    pages, histories = np.arange(3), [[], [7, -(1 << 62)], list(range(100))]
    spans = [Span([1, 2], len(past), pages, [(2, 0, 1)], past, pages + 1) for past in histories]
    rows = np.arange(24).reshape(6, 4)
    step = step_of(spans, [])
    step = replace(step, spans=rows[:, :2], coordinates=rows, given={"image 0": rows.astype(np.float32)})
    sent = {name: np.ascontiguousarray(array) for name, array in message_of(step).items()}
    got = step_in(safetensors.numpy.load(safetensors.numpy.save(sent)))
    for field in fields(step):
        if field.name != "histories":
            np.testing.assert_equal(getattr(got, field.name), getattr(step, field.name))
    for own, history in zip(got.histories, histories, strict=True):
        assert (len(own), own[-64:]) == (len(history), history[-64:])
    assert got.histories[2][98] == 98
    with pytest.raises(KeyError):
        got.histories[2][35]
