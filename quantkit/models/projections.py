"""Matrices that share their input, and that files hold either apart or fused."""

from quantkit.graph import Node, Ops


def projections(
    ops: Ops, h: Node, name: str, widths: dict[str, int], *, fused: str, needs_bias: bool = False
) -> list[Node]:
    """The products with several matrices, which a file may hold one under another as `fused`."""
    if not ops.has(f"{name}{fused}.weight"):
        return [ops.linear(h, name + role, width, needs_bias=needs_bias) for role, width in widths.items()]
    biases = [f"{name}{role}.bias" for role in widths]
    are_apart = any(map(ops.has, biases)) and not ops.has(f"{name}{fused}.bias")
    whole = ops.linear(h, name + fused, sum(widths.values()), needs_bias=needs_bias and not are_apart)
    parts = ops.split(whole, list(widths.values()))
    if not are_apart:
        return parts
    return [part + ops.vector(bias, part.width) for part, bias in zip(parts, biases, strict=True)]
