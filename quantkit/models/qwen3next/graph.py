"""Qwen3-Next: Qwen3.5 with experts, but that its files group a delta net's rows by key head."""

from quantkit.graph import Node, Ops
from quantkit.models.mixers import DeltaNet
from quantkit.models.qwen35moe.graph import Qwen35Moe


class _GroupedDeltaNet(DeltaNet):
    tiled = False

    def inputs(self, ops: Ops, h: Node, name: str) -> list[Node]:
        if not ops.has(name + "ssm_in.weight"):  # which only the first files have
            return super().inputs(ops, h, name)
        widths = [self.key_width, self.key_width, self.inner_width, self.inner_width]
        q, k, v, z = ops.split(ops.linear(h, name + "ssm_in", sum(widths)), widths, heads=self.groups)
        return [ops.join(ops.join(q, k, k.width), v, v.width), z]

    def rates(self, ops: Ops, h: Node, name: str) -> list[Node]:
        return ops.split(ops.linear(h, name + "ssm_ba", 2 * self.heads), [self.heads] * 2, heads=self.groups)


class Qwen3Next(Qwen35Moe):
    delta_net = _GroupedDeltaNet


GRAPH = Qwen3Next
