"""Puts a GGUF file's weights in their places in a transformers model, undoing conversion's reorderings."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import Fill, Fills, TorchModel
from quantkit.torch.modules import Embedding, Experts, Linear, ReorderedLinear, SideBySide, Stack
from quantkit.torch.tensors import Tensors


class Filler:
    def __init__(self, tensors: Tensors, decoder: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        self._tensors, self._decoder, self._device, self._dtype = tensors, decoder, device, dtype

    def fill(self, model: Any, described: TorchModel) -> None:
        body = model.model
        self._put_all(body, described.body, "")
        embedding = model.get_input_embeddings()
        others = {getattr(body, path): scale for path, scale in described.other_embedding_scales.items()}
        for table, scale in {embedding: described.embedding_scale, **others}.items():
            table.scale.fill_(scale)
            table.to(self._dtype)
        if "output.weight" in self._tensors:
            model.lm_head = self._linear(["output"])
        else:
            model.lm_head = Linear(embedding.weight, embedding.type_name)
        # The runtime's frequencies cover every kind of scaling, a file's own table included.
        for kind, rope in described.rotations.items():
            setattr(body.rotary_emb, f"{kind}attention_scaling", rope.magnitude)
            for name in ("inv_freq", "original_inv_freq"):
                setattr(body.rotary_emb, kind + name, self._tensor(rope.frequencies, torch.float32))
        for index, layer in enumerate(body.layers):
            self._put_all(layer, described.layer, f"blk.{index}.")
            for attention in (module for module in layer.children() if hasattr(module, "scaling")):
                attention.scaling = self._decoder.score_scale
            if f"blk.{index}.attn_k_b.weight" in self._tensors:
                layer.self_attn.kv_b_proj = self._joined_heads(f"blk.{index}.")

    def _put_all(self, root: nn.Module, fills: Fills, prefix: str) -> None:
        for path, fill in fills.items():
            *parents, leaf = path.split(".")
            parent = reduce(lambda module, name: getattr(module, name, None), parents, root)
            place, names = getattr(parent, leaf, None), [prefix + name for name in fill.tensors.split()]
            if isinstance(place, torch.Tensor):
                self._put_values(parent, leaf, names[0], fill)
            elif place is not None and all(f"{name}.weight" in self._tensors for name in names):
                setattr(parent, leaf, self._module(place, names, fill))

    def _module(self, module: Any, names: list[str], fill: Fill) -> nn.Module:
        if isinstance(module, nn.Embedding):
            return Embedding(*self._packed(names[0]))
        if isinstance(module, nn.Linear):
            return self._linear(names, fill.rows, fill.columns)
        if len(names) > 1:
            *gate, up, down = map(self._stack, names)
            return Experts(gate[0] if gate else None, up, down, fill.activation)
        self._put_values(module, "weight", f"{names[0]}.weight", fill)
        if isinstance(module, nn.Conv1d) and f"{names[0]}.bias" in self._tensors:
            module.bias = nn.Parameter(self._bias(names[0], fill.rows))
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = self._decoder.epsilon
        return module

    def _stack(self, name: str) -> Stack:
        (data, type_name), bias = self._packed(name), self._bias(name, ())
        return Stack(data, type_name, None if bias is None else bias.reshape(len(data), -1))

    def _put_values(self, module: Any, leaf: str, name: str, fill: Fill) -> None:
        empty = getattr(module, leaf)
        if fill.zero_if_absent and name not in self._tensors:
            values = np.zeros(empty.shape, np.float32)
        else:
            values = _returned(self._tensors.values(name), fill.rows).reshape(empty.shape)
        values = fill.adjust(values) if fill.adjust else values
        if isinstance(empty, nn.Parameter):
            setattr(module, leaf, nn.Parameter(self._tensor(values, empty.dtype)))
        else:  # a router's bias, whose small differences choose the experts
            setattr(module, leaf, self._tensor(values, torch.float32))

    def _linear(
        self, names: list[str], rows: Sequence[range] = (), columns: Sequence[range] = ()
    ) -> nn.Module:
        parts = [self._tensors.packed(f"{name}.weight") for name in names]
        biases = [self._bias(name, rows if len(names) == 1 else ()) for name in names]
        types = {type_name for _, type_name in parts}
        if len(parts) > 1 and (len(types) > 1 or any(bias is not None for bias in biases)):
            apart = [
                Linear(self._moved(data), type_name, bias)
                for (data, type_name), bias in zip(parts, biases, strict=True)
            ]
            return SideBySide(apart, self._moved(np.argsort(np.concatenate(rows))) if rows else None)
        whole = np.concatenate([data for data, _ in parts]) if len(parts) > 1 else parts[0][0]
        data = self._moved(_returned(whole, rows))
        if columns:
            return ReorderedLinear(data, parts[0][1], biases[0], self._moved(np.concatenate(columns)))
        return Linear(data, parts[0][1], biases[0])

    def _bias(self, name: str, rows: Sequence[range]) -> torch.Tensor | None:
        if f"{name}.bias" not in self._tensors:
            return None
        return self._tensor(_returned(self._tensors.values(f"{name}.bias").ravel(), rows), self._dtype)

    def _joined_heads(self, prefix: str) -> Linear:
        """The file has the keys' part transposed, so its blocks run the wrong way to stay packed."""
        keys, values = (self._tensors.values(f"{prefix}attn_{role}_b.weight") for role in "kv")
        both = np.concatenate([keys.swapaxes(-1, -2), values], axis=-2).astype(np.float16)
        return Linear(self._tensor(both.reshape(-1, both.shape[-1]).view(np.uint8)), "F16")

    def _packed(self, name: str) -> tuple[torch.Tensor, str]:
        data, type_name = self._tensors.packed(f"{name}.weight")
        return self._moved(data), type_name

    def _moved(self, array: NDArray[Any]) -> torch.Tensor:
        """For an array that is ours, and so need not be copied."""
        return torch.from_numpy(array).to(self._device)

    def _tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(array, dtype=dtype, device=self._device)


def _returned(array: NDArray[Any], rows: Sequence[range]) -> NDArray[Any]:
    """With each row back where conversion took it from."""
    return array[np.argsort(np.concatenate(rows))] if rows else array
