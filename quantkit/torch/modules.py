"""Modules whose `weight` is a frozen uint8 parameter, with the bytes that a GGUF file holds."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quantkit.errors import ArgumentError
from quantkit.format.mapping import reading_arrays
from quantkit.kernels.backends import named_choice
from quantkit.reference.formulas import Formula, Read, evaluate
from quantkit.reference.types import type_named
from quantkit.torch.operators import dequantize, linear

_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "subtract", "multiply", "divide", "negative")},
    "constant": torch.tensor,
    "exp": lambda x: x.clamp(
        max=math.log(torch.finfo(x.dtype).max) - 1
    ).exp(),  # infinity would spoil gradients
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "multiply_add": lambda a, b, c: a * b + c,
}


def _packed(data: Any, ndim: int) -> nn.Parameter:
    # An array is copied, since a file's is mapped read-only and torch has no such tensors.
    with reading_arrays(data):
        tensor = torch.from_numpy(data.copy()) if isinstance(data, np.ndarray) else data
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.uint8 or tensor.ndim != ndim:
        found = f"{tensor.dtype} {list(tensor.shape)}" if isinstance(tensor, Tensor) else type(data).__name__
        raise ArgumentError(
            f"Packed data must be uint8 with {ndim} axes, but this is {found}. "
            "Pass a GGUF tensor's .data, or what quantkit.quantize gives."
        )
    return (
        tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.contiguous(), requires_grad=False)
    )


class _Packed(nn.Module):
    def _hold(self, data: Any, type_name: str, backend: str, ndim: int = 2) -> tuple[int, int]:
        """Give the rows and columns. The dense base class is not initialised: it would allocate them."""
        nn.Module.__init__(self)
        named_choice("auto", backend)
        ggml_type = type_named(type_name)
        self.weight, self.type_name, self.backend = _packed(data, ndim), ggml_type.name, backend.lower()
        return self.weight.shape[-2], ggml_type.columns(self.weight.shape[-1])

    def reset_parameters(self) -> None:
        """Packed weights have no random state to go back to."""

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, type={self.type_name}".removeprefix(", ")


class Linear(_Packed, nn.Linear):
    """`x @ w.T + bias` for packed `data` [out_features, row_bytes]. Gradients reach x and the bias."""

    def __init__(self, data: Any, type_name: str, bias: Any = None, *, backend: str = "auto") -> None:
        self.out_features, self.in_features = self._hold(data, type_name, backend)
        if bias is not None:
            bias = nn.Parameter(
                torch.asarray(bias, device=self.weight.device, copy=True, requires_grad=False)
            )
            if bias.shape != (self.out_features,):
                raise ArgumentError(f"The bias has shape {list(bias.shape)}. Pass [{self.out_features}].")
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        product = linear(x, self.weight, self.type_name, self.backend)
        return product if self.bias is None else product + self.bias.to(x.dtype)


class ReorderedLinear(Linear):
    """Its column j is for input `columns[j]`. Packed columns share scales, so the inputs move instead."""

    def __init__(self, data: Any, type_name: str, bias: Any, columns: Tensor) -> None:
        super().__init__(data, type_name, bias)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.index_select(-1, self.columns))


class Embedding(_Packed, nn.Embedding):
    """Rows of packed `data` [num_embeddings, row_bytes], times `scale`. `.to(dtype)` sets their dtype."""

    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(self, data: Any, type_name: str, *, scale: float = 1.0, backend: str = "auto") -> None:
        self.num_embeddings, self.embedding_dim = self._hold(data, type_name, backend)
        self.register_buffer("scale", torch.tensor(float(scale), device=self.weight.device), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = dequantize(nn.functional.embedding(ids, self.weight), self.type_name, self.backend)
        return rows.to(self.scale.dtype) * self.scale


class Stack(_Packed):
    """One matrix for each expert."""

    def __init__(self, data: Any, type_name: str, bias: Tensor | None = None) -> None:
        self._hold(data, type_name, "auto", ndim=3)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias))

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        product = linear(x, self.weight, self.type_name, self.backend, experts)
        return product if self.bias is None else product + self.bias[experts].to(x.dtype)


class Experts(nn.Module):
    """In the place of transformers' own, which hold gate and up in one tensor and so in one type.

    Those without a gate square their ReLU. `activation` is of gate and up, if it is not the usual.
    """

    def __init__(self, gate: Stack | None, up: Stack, down: Stack, activation: Formula | None = None) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.activation = gate, up, down, activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
        up = self.up(x, top_k_index)
        if self.gate is None:
            inner = up.relu().square()
        elif self.activation is None:
            inner = nn.functional.silu(self.gate(x, top_k_index)) * up
        else:
            inner = evaluate(self.activation, {Read(0): self.gate(x, top_k_index), Read(1): up}, _PRIMITIVES)
        return (self.down(inner, top_k_index) * top_k_weights[..., None]).sum(1).to(x.dtype)


class SideBySide(nn.ModuleList):
    """Joins the results of matrices that transformers holds as one, and then takes them in `order`."""

    def __init__(self, parts: list[Linear], order: Tensor | None) -> None:
        super().__init__(parts)
        self.register_buffer("order", order, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([part(x) for part in self], dim=-1)
        return joined if self.order is None else joined.index_select(-1, self.order)
