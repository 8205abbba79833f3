"""Recurrent operation x instruction set, against the reference."""

import numpy as np
import pytest

from quantkit.graph.nodes import Hidden, Vector
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.kernels.cpu.compiler.memory import aligned_zeros, float_rows
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.reference import recurrent
from quantkit.runtime.cache.step import NO_SLOT
from quantkit.runtime.devices.cpu.recurrent import add_stage
from quantkit.runtime.devices.cpu.states import slot_values
from quantkit.runtime.devices.cpu.step import StateRuns
from tests.kernels.harness import nmse

ROWS, SLOTS = 40, 5
FLOAT32_NMSE = 1e-12  # errors of about eight units in the last place


def conv(width, taps, *, mamba):
    bias = Vector(width, "bias") if mamba else None
    return CausalConv(width, Hidden(width), Vector(width * taps, "kernel"), bias, mamba, 0)


def delta(heads, key_heads, key_size, value_size, *, tiled):
    widths = [key_heads * key_size] * 2 + [heads * value_size, heads, heads]
    return DeltaRule(heads * value_size, *map(Hidden, widths), key_heads, tiled, 1e-6, 0)


def mamba(heads, groups, state_size, head_size):
    widths = heads * head_size, groups * state_size, groups * state_size, heads
    return Mamba2(widths[0], *map(Hidden, widths), Vector(heads, "a"), Vector(heads, "d"), groups, 0)


NODES = {
    "conv": conv(300, 4, mamba=True),
    "conv-plain": conv(7, 3, mamba=False),
    "conv-no-state": conv(32, 1, mamba=False),
    "delta": delta(4, 2, 128, 128, tiled=True),
    "delta-ragged-tiled": delta(6, 2, 19, 21, tiled=True),
    "delta-ragged-grouped": delta(6, 2, 19, 21, tiled=False),
    "mamba": mamba(4, 1, 128, 64),
    "mamba-ragged": mamba(6, 2, 3, 5),
}


@pytest.fixture(params=NODES.values(), ids=NODES)
def node(request):
    return request.param


def random_inputs(node):
    rng = np.random.default_rng(0)
    inputs = {each: rng.standard_normal((ROWS, each.width), np.float32) for each in node.inputs}
    for name, sign in (("log_decay", -0.2), ("beta", 0.3), ("dt", 0.3), ("a", -1)):
        if each := getattr(node, name, None):
            inputs[each] = sign * np.abs(inputs[each])
    return inputs


def expected(node, inputs):
    """Of one sequence from its start."""

    def by_head(x, groups):
        heads = np.arange(node.heads)
        numbers = heads % groups if getattr(node, "tiled", False) else heads // (node.heads // groups)
        return inputs[x].reshape(ROWS, groups, -1)[:, numbers]

    if isinstance(node, CausalConv):
        state = np.zeros((node.taps - 1, node.width), np.float32)
        kernel = inputs[node.kernel][0].reshape(node.width, -1)
        out = np.array([recurrent.causal_conv(state, x, kernel) for x in inputs[node.x]])
        out += inputs[node.bias][0] if node.bias else 0
        return out / (1 + np.exp(-out)) if node.silu else out
    if isinstance(node, DeltaRule):
        state = np.zeros((node.heads, node.key_size, node.value_size), np.float32)
        rows = by_head(node.q, node.key_heads), by_head(node.k, node.key_heads), by_head(node.v, node.heads)
        tokens = zip(*rows, inputs[node.log_decay], inputs[node.beta], strict=True)
        return np.array([recurrent.delta_rule(state, *token, node.epsilon).ravel() for token in tokens])
    state = np.zeros((node.heads, node.state_size, node.head_size), np.float32)
    rows = by_head(node.x, node.heads), by_head(node.b, node.groups), by_head(node.c, node.groups)
    tokens, a, d = zip(*rows, inputs[node.dt], strict=True), inputs[node.a][0], inputs[node.d][0]
    return np.array([recurrent.mamba2(state, *token, a, d).ravel() for token in tokens])


class Stage:
    """Whatever the kernel should not use starts as NaN."""

    def __init__(self, node, inputs, threads=1):
        self.node, self.inputs, self.runs = node, inputs, StateRuns(ROWS)
        self.floats = {each: float_rows(ROWS, each.width) for each in (node, *inputs)}
        self.states = aligned_zeros((SLOTS, slot_values(node)), np.float32)
        for array in (self.states, *self.floats.values()):
            array[:] = np.nan
        self._place(range(ROWS))
        self.program = Program(threads)
        add_stage(self.program, node, self.floats, self.states, self.runs)

    def _place(self, positions):
        for each, rows in self.inputs.items():
            if isinstance(each, Vector):
                self.floats[each][0, : each.width] = rows[0]
            else:
                self.floats[each][: len(positions), : each.width] = rows[positions]

    def step(self, *runs):
        """Each run is (first position, stop, source, target). Gives the positions, and their results."""
        positions, table = [], []
        for first, stop, source, target in runs:
            table.append((len(positions), stop - first, source, target))
            positions += range(first, stop)
        self._place(positions)
        self.runs.set(np.array(table, np.int64))
        self.program.run()
        return positions, self.floats[self.node][: len(positions), : self.node.width].copy()


def test_matches_the_reference(cpu, node):
    inputs = random_inputs(node)
    _, got = Stage(node, inputs).step((0, ROWS, NO_SLOT, 0))
    assert nmse(got, expected(node, inputs)) < FLOAT32_NMSE


def test_bits_depend_on_neither_cuts_nor_slots_nor_other_sequences(cpu, node):
    inputs = random_inputs(node)
    _, want = Stage(node, inputs).step((0, ROWS, NO_SLOT, 0))
    stage = Stage(node, inputs, threads=3)
    for runs in [
        [(0, 1, NO_SLOT, 0), (1, 9, 0, 1), (9, 11, 1, 2), (0, 2, NO_SLOT, 3)],  # snapshots in slots 0 and 1
        [(11, 12, 2, 2), (9, 20, 1, 4), (2, 3, 3, 3)],
        [(9, 10, 1, 3), (9, 13, 1, 4), (12, 13, 2, 2)],  # one source for two sequences
        [(1, 6, 0, 0), (13, 30, 4, 4), (30, ROWS, 4, 1), (0, 3, NO_SLOT, 2)],
        *([(position, position + 1, 3, 3)] for position in range(10, 20)),
    ]:
        positions, got = stage.step(*runs)
        np.testing.assert_array_equal(got, want[positions])


@pytest.mark.parametrize("name", ["delta", "mamba"])
def test_a_fading_state_skips_the_subnormal_numbers(cpu, name):
    node = NODES[name]
    inputs = random_inputs(node)
    inputs[node.k if name == "delta" else node.b][1:] = 0
    inputs[node.log_decay if name == "delta" else node.dt][:] = -0.5 if name == "delta" else 0.5
    if name == "mamba":
        inputs[node.a][:] = -1
    stage = Stage(node, inputs)
    stage.step((0, 1, NO_SLOT, 0))
    assert stage.states[0].any()
    for _ in range(6):
        stage.step((1, ROWS, 0, 0))
    assert not stage.states[0].any()  # the least subnormal times e**-0.5 would round to itself
    assert np.float32(1e-38) * np.float32(0.01) > 0  # the caller's thread has its own mode back
