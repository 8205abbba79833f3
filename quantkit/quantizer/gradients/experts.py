"""Routed experts. The choice of experts is a constant; their shares are not.

A *pair* is a row with one of its experts. Pairs lie in the order of the experts.
"""

from collections.abc import Callable

import numpy as np

from quantkit import graph
from quantkit.quantizer.encoders import Floats
from quantkit.quantizer.gradients.formulas import Expression
from quantkit.quantizer.gradients.matrices import Indices, runs_of
from quantkit.quantizer.gradients.passes import Derived, Gradients, Pass, Values
from quantkit.reference.operations import hadamard
from quantkit.reference.router import LEAST_SUM
from quantkit.runtime.devices.reference.experts import route


def experts(run: Pass, node: graph.Experts, values: Values) -> Derived:
    matrices, router, x, logits = run.matrices, node.router, values[node.x], values[node.logits]
    chosen, _ = route(router, logits, values[node.bias] if node.bias else None)
    shares, through_router = _shares(router, logits, chosen)
    order = np.argsort(chosen.ravel(), kind="stable")
    sources, places = order // router.used, np.argsort(order).reshape(chosen.shape)
    counts = np.bincount(chosen.ravel(), minlength=router.experts).tolist()
    runs, formula = list(runs_of(counts)), node.inner_formula
    projected = {name: matrices.forward(name, x, counts, sources) for name in node.projections}
    tables = [values[table].reshape(router.experts, -1) for table in node.tables]
    signs = values[node.down_signs] if node.down_signs else np.float32(1)
    inner = np.empty((len(order), node.inner_width), x.dtype)

    def parts_of(arrays: dict[str, Floats], pairs: slice) -> list[Floats]:
        return [part for a in arrays.values() for part in np.hsplit(a[pairs], a.shape[1] // node.inner_width)]

    def activation(expert: int, pairs: slice) -> Expression:
        operands = parts_of(projected, pairs) + [table[expert : expert + 1] for table in tables]
        return Expression(formula, operands, node.inner_width)

    def activate(job: tuple[int, slice]) -> None:
        value = activation(*job).value()
        inner[job[1]] = hadamard(value * signs, node.down_block) if node.down_block else value

    matrices.workers.map(activate, runs)
    results = products = matrices.forward(node.down, inner, counts)
    if node.down_bias:
        results = products + values[node.down_bias].reshape(router.experts, -1)[chosen.ravel()[order]]
    out = values[node.addend].copy() if node.addend else np.zeros((len(x), node.width), x.dtype)
    for slot in range(router.used):
        part = results[places[:, slot]]
        out += np.multiply(part, shares[:, slot, None], out=part)

    def back(gradient: Floats) -> Gradients:
        d_results = gradient[sources]
        yield node.addend, gradient
        yield node.logits, through_router(np.einsum("pw,pw->p", d_results, results)[places])
        d_results *= shares.ravel()[order, None]
        d_inner = matrices.backward(node.down, d_results, counts)
        d_projected = {name: np.empty_like(each) for name, each in projected.items()}
        d_tables, d_bias = [np.zeros_like(t) for t in tables], np.zeros((len(counts), node.width), x.dtype)

        def through_activation(job: tuple[int, slice]) -> None:
            expert, pairs = job
            own = hadamard(d_inner[pairs], node.down_block) * signs if node.down_block else d_inner[pairs]
            targets = parts_of(d_projected, pairs) + [table[expert : expert + 1] for table in d_tables]
            for operand, found in activation(expert, pairs).gradients(own).items():
                targets[operand][:] = found
            if node.down_bias:
                d_bias[expert] = d_results[pairs].sum(axis=0)

        matrices.workers.map(through_activation, runs)
        for expert, pairs in runs:
            rows = sources[pairs]
            run.show(node.down, expert, rows, inner[pairs], products[pairs], d_results[pairs])
            own = x[rows]
            for name, each in projected.items():
                run.show(name, expert, rows, own, each[pairs], d_projected[name][pairs])
        dx = np.zeros_like(x)
        for name, each in d_projected.items():
            by_pair = matrices.backward(name, each, counts)
            for slot in range(router.used):
                dx += by_pair[places[:, slot]]
        yield node.x, dx
        yield node.down_bias, d_bias.reshape(1, -1)
        yield from zip(node.tables, (table.reshape(1, -1) for table in d_tables), strict=True)

    return out, back


def _shares(
    router: graph.Router, logits: Floats, chosen: Indices
) -> tuple[Floats, Callable[[Floats], Floats]]:
    """[rows, used], and the way from their gradient to that of the logits."""
    if router.given:
        probabilities = logits
    elif router.sigmoid:
        probabilities = np.exp(-np.logaddexp(0, -logits))
    else:
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    own = np.take_along_axis(probabilities, chosen, axis=1)
    sums = np.maximum(own.sum(axis=1, keepdims=True), LEAST_SUM) if router.normalise else np.float32(1)

    def back(gradient: Floats) -> Floats:
        if router.normalise:
            gradient = gradient - (sums > LEAST_SUM) * (gradient * own).sum(axis=1, keepdims=True) / sums
        found = np.zeros_like(probabilities)
        np.put_along_axis(found, chosen, gradient * router.scale / sums, axis=1)
        if not router.given:
            means = (found * probabilities).sum(axis=1, keepdims=True)
            found = probabilities * (found * (1 - probabilities) if router.sigmoid else found - means)
        return found

    return (own / sums * router.scale).astype(logits.dtype), back
