"""A mixture of experts."""

from collections.abc import Callable
from dataclasses import dataclass

from quantkit.graph.nodes import Node, Vector
from quantkit.graph.weights import Form
from quantkit.reference import formulas
from quantkit.reference.formulas import Formula, Read
from quantkit.reference.router import Router


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Node):
    """`addend` + the weighted sum over a row's chosen experts of `down(activation(gate(x), up(x)))`.

    `gate` and `up` are [experts, inner_width, x.width] and `down` is [experts, width, inner_width], each of
    its own type. Without `gate`, either the activation takes one operand, or each expert of `up` has the
    gate's rows and then its own. On a device of its own, it takes x and the logits and gives one row back.
    """

    x: Node
    logits: Node
    bias: Node | None
    """Of the scores. It may differ from row to row."""
    router: Router
    gate: str | None
    up: str
    down: str
    inner_width: int
    addend: Node | None = None
    activation: Formula = formulas.SILU_GATED
    gate_scale: Vector | None = None
    """For each expert, a factor of that matrix."""
    up_scale: Vector | None = None
    down_scale: Vector | None = None
    gate_bias: Vector | None = None
    """For each expert, a row to add to that product, after its factor."""
    up_bias: Vector | None = None
    down_bias: Vector | None = None
    down_block: int = 0
    """If set, `down` multiplies the activation's `Hadamard` transform, with `down_signs`."""
    down_signs: Vector | None = None

    @property
    def matrices(self) -> dict[str, int]:
        return dict.fromkeys(self.weights, self.router.experts)

    @property
    def projections(self) -> dict[str, int]:
        """The weights that multiply x, and the rows of one expert in each."""
        if self.gate:
            return {self.gate: self.inner_width, self.up: self.inner_width}
        return {self.up: len(self.activation.reads) * self.inner_width}

    @property
    def tables(self) -> list[Vector]:
        """The scales and biases that `inner_formula` reads. Each has a row for each expert."""
        every = self.gate_scale, self.up_scale, self.down_scale, self.gate_bias, self.up_bias
        return list(dict.fromkeys(table for table in every if table))

    @property
    def inner_formula(self) -> Formula:
        """What `down` multiplies. Its operands are the activation's, then the expert's rows of `tables`."""
        count = len(self.activation.reads)
        place = {table: index for index, table in enumerate(self.tables, count)}
        products: dict[Read, Formula] = {}
        for index, (scale, bias) in enumerate(
            [(self.gate_scale, self.gate_bias), (self.up_scale, self.up_bias)][-count:]
        ):
            product = Read(index) * Read(place[scale], 0, 0) if scale else Read(index)
            products[Read(index)] = product + Read(place[bias]) if bias else product
        formula = self.activation.replaced(products)
        return formula * Read(place[self.down_scale], 0, 0) if self.down_scale else formula

    def traffic(self, form: Callable[[str], Form], cell_bytes: int, cached: int) -> float:
        return super().traffic(form, cell_bytes, cached) * self.router.used / self.router.experts
