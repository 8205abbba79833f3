"""Lowers each recurrent node to one stage."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from quantkit.graph import Node
from quantkit.graph.recurrent import CausalConv, DeltaRule, Mamba2
from quantkit.kernels.cpu import recurrent
from quantkit.kernels.cpu.compiler.memory import GROUP, float_rows, round_up
from quantkit.kernels.cpu.parallel.program import Program
from quantkit.kernels.cpu.shapes import CONV_CHANNELS
from quantkit.runtime.devices.cpu.states import state_heads
from quantkit.runtime.devices.cpu.step import StateRuns
from quantkit.runtime.devices.device import Floats

if TYPE_CHECKING:
    from quantkit.runtime.devices.cpu.lowering import Lowering

_Recurrent: TypeAlias = CausalConv | DeltaRule | Mamba2


def add_recurrent(lowering: "Lowering", node: _Recurrent) -> None:
    add_stage(
        lowering.stages, node, lowering.floats, lowering.device.states(node), lowering.step.state_runs()
    )
    lowering.finish(node)


def add_stage(
    stages: Program,
    node: _Recurrent,
    floats: Mapping[Node, Floats],
    states: Floats,
    runs: StateRuns,
) -> None:
    """`floats` has the rows of the node and of its inputs. The result is neither padded nor quantized."""
    common = floats[node], states, runs.table, runs.chains
    if isinstance(node, CausalConv):
        width = round_up(node.width, GROUP)
        inputs = floats[node.x], _by_tap(node, floats), width
        call = recurrent.causal_conv(*common, *inputs, taps=node.taps, silu=node.silu)
        stages.add(call, -(-width // CONV_CHANNELS), runs.chain_count)
        return
    shape = state_heads(node)
    if isinstance(node, DeltaRule):
        rows = [floats[each] for each in (node.q, node.k, node.v, node.log_decay, node.beta)]
        counts = node.heads, node.key_heads, 1 if node.tiled else node.heads // node.key_heads
        call = recurrent.delta_rule(
            *common, *rows, *counts, float(node.epsilon), shape=shape, by_channel=node.by_channel
        )
    else:
        rows = [floats[each] for each in (node.x, node.b, node.c, node.dt)]
        rows += [floats[node.a][0], floats[node.d][0]]
        call = recurrent.mamba2(*common, *rows, node.heads, node.heads // node.groups, shape=shape)
    stages.add(call, node.heads * shape.tiles, runs.chain_count)


def _by_tap(node: CausalConv, floats: Mapping[Node, Floats]) -> Floats:
    weights = float_rows(node.taps + 1, node.width)
    kernel = floats[node.kernel][0, : node.kernel.width].reshape(node.width, -1)
    weights[: -1 : node.dilation, : node.width] = kernel.T
    if node.bias:
        weights[-1, : node.width] = floats[node.bias][0, : node.width]
    return weights
