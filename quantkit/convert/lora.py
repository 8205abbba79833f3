"""Merges a LoRA adapter into a checkpoint's weights as their rows are read, in float32.

A matrix W becomes W + scale * B @ A. DoRA then gives each output's weights the length that it learned. An
adapter may also bring whole tensors (`modules_to_save`, biases) and single rows of the embedding.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from quantkit.convert.adapter import Adapter, is_named
from quantkit.convert.matching import plain_name
from quantkit.convert.merged_weights import (
    Change,
    ColumnScaling,
    ExpertUpdate,
    Floats,
    LowRank,
    MergedWeight,
    all_rows,
)
from quantkit.convert.weights import Weight, read_weights
from quantkit.errors import FormatError
from quantkit.models.mapping.decoder import EMBEDDING, OUTPUT
from quantkit.quantizer.source import row_ranges

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\."
    r"(?P<role>lora_.*|(?:token_adapter\.)?trainable_tokens_delta|[^.]+)"
)
# Publishers' names for the parts of a mixture of experts, and those that transformers has for them.
_RENAMINGS = (
    (r"block_sparse_moe\.input_linear\.weight$", "mlp.experts.gate_up_proj"),
    (r"block_sparse_moe\.output_linear\.weight$", "mlp.experts.down_proj"),
    (r"block_sparse_moe\.", "mlp."),
    (r"router\.layer\.", "router."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"^(word_)?embeddings\.", "embed_tokens."),
    (r"\.token_adapter\.", "."),
)
_FACTORS_KEPT = 16


def merged(
    weights: dict[str, Weight], adapter: Adapter, is_tied: bool | None, unused: tuple[str, ...]
) -> dict[str, Weight]:
    """`is_tied` is what config.json says. Tensors whose names start with one of `unused` are skipped."""
    return _Merger(weights, adapter, is_tied).run(unused)


class _Merger:
    def __init__(self, weights: dict[str, Weight], adapter: Adapter, is_tied: bool | None) -> None:
        self._adapter = adapter
        self._weights = dict(weights)
        self._names = {_usual_name(name): name for name in weights}
        self._whole = lru_cache(_FACTORS_KEPT)(all_rows)  # every piece of a matrix needs the same factors
        tables = [name for name in (EMBEDDING, OUTPUT) if name in self._names]
        self._is_tied = bool(tables) and (OUTPUT not in tables if is_tied is None else is_tied)
        self._is_one_table = self._is_tied and len(tables) == 1
        if self._is_one_table:
            self._put(OUTPUT if EMBEDDING in tables else EMBEDDING, self._weights[self._names[tables[0]]])

    def run(self, unused: tuple[str, ...]) -> dict[str, Weight]:
        groups: dict[tuple[str, str], dict[str, Weight]] = defaultdict(dict)
        tensors = read_weights(self._adapter.weights_file())
        if not tensors:
            raise FormatError(f"{self._adapter.path} holds no tensors. Save the adapter again.")
        skipped: list[str] = []
        # A module that was saved whole has left its tie, so what it shared must not overwrite it.
        for tensor in sorted(tensors, key=lambda one: self._adapter.replaces(one.name.rpartition(".")[0])):
            if not (key := _KEY.fullmatch(tensor.name)):
                raise self._misfit(tensor, "has no place in the model")
            if plain_name(key["module"] + ".").startswith(unused):
                skipped.append(tensor.name)
                continue
            tensor.check(tensor.shape)
            module = key["module"].removesuffix(".token_adapter")
            if key["role"].startswith("lora_") or key["role"].endswith("trainable_tokens_delta"):
                role = key["role"].removesuffix(".weight").removeprefix("token_adapter.")
                groups[module, key["nesting"]][role] = tensor
            else:
                self._replace(module, key["role"], tensor)
        for (module, _), parts in groups.items():
            self._apply(module, parts)
            if parts:
                raise self._adapter.unsupported(f"the tensor {next(iter(parts.values())).name[:150]!r}")
        if skipped:
            logging.getLogger("quantkit").warning(
                f"{self._adapter.path} has {len(skipped):,} tensor(s) outside the language model, such as "
                f"{skipped[0][:150]!r}. They are left out."
            )
        if self._is_one_table:
            self._join_tables()
        return self._weights

    def _join_tables(self) -> None:
        """The head is stored only if the adapter has made it differ from the embedding."""
        if _are_equal(*(self._weights[self._names[name]] for name in (EMBEDDING, OUTPUT))):
            del self._weights[self._names[OUTPUT]]

    def _put(self, name: str, weight: Weight) -> None:
        key = self._names.setdefault(name, name)
        self._weights[key] = replace(weight, name=key)

    def _find(self, name: str, tensor: Weight) -> Weight:
        if name not in self._names:
            raise self._misfit(tensor, "has no place in the model")
        return self._weights[self._names[name]]

    def _change(self, name: str, base: Weight | None, like: Weight, change: Change) -> None:
        fields: dict[str, Any] = {key: getattr(like, key) for key in Weight.__dataclass_fields__}
        self._put(name, MergedWeight(**fields, base=base, change=change))

    def _replace(self, module: str, role: str, tensor: Weight) -> None:
        name = _usual_name(f"{module}.{role}")
        self._find(name, tensor)
        is_shared = self._adapter.keeps_tie or not self._adapter.replaces(module)
        for each in self._tied_to(name) if is_shared else (name,):
            self._put(each, tensor)

    def _tied_to(self, name: str) -> tuple[str, ...]:
        return (EMBEDDING, OUTPUT) if self._is_tied and name in (EMBEDDING, OUTPUT) else (name,)

    def _apply(self, module: str, parts: dict[str, Weight]) -> None:
        """Takes from `parts` what it uses."""
        name = _usual_name(f"{module}.weight")
        if rows := parts.pop("trainable_tokens_delta", None):
            for each in self._tied_to(name):
                self._set_rows(each, module, rows)
        elif "lora_embedding_A" in parts:
            self._add_to_embedding(name, module, parts)
        elif name.endswith(".experts.weight"):
            self._add_to_experts(module, parts)
        else:
            self._add_to_matrix(name, module, parts)

    def _take(self, parts: dict[str, Weight], module: str, role: str) -> Weight:
        if role not in parts:
            raise FormatError(
                f"{self._adapter.path} lacks {role} for {module[:100]}. Save the adapter again."
            )
        return parts.pop(role)

    def _factors(self, module: str, a: Weight, b: Weight, outputs: int, inputs: int) -> float:
        """Checks that B @ A is [outputs, inputs], and gives its scale."""
        self._adapter.check_target(module)
        rank = a.shape[0] if a.shape else 0
        self._require(a, (max(rank, 1), inputs))
        self._require(b, (outputs, rank))
        return self._adapter.scale(module, rank)

    def _matrix(self, name: str, tensor: Weight) -> Weight:
        if len((base := self._find(name, tensor)).shape) != 2:
            raise self._misfit(tensor, "is for a matrix, which the model does not have there")
        return base

    def _magnitudes(self, module: str, parts: dict[str, Weight], count: int) -> Weight | None:
        if not self._adapter.is_dora:
            return None
        return self._require(self._take(parts, module, "lora_magnitude_vector"), (count,))

    def _add_to_matrix(self, name: str, module: str, parts: dict[str, Weight]) -> None:
        a, b = self._take(parts, module, "lora_A"), self._take(parts, module, "lora_B")
        base = self._matrix(name, a)
        scale = self._factors(module, a, b, *base.shape)
        magnitudes = self._magnitudes(module, parts, base.shape[0])

        def set_lengths(values: Floats, rows: range) -> None:
            assert magnitudes
            values *= (magnitudes.read(rows.start, rows.stop) / np.linalg.norm(values, axis=1))[:, None]

        self._change(name, base, base, LowRank(self._whole, a, b, scale))
        if magnitudes:
            self._change(name, self._find(name, a), base, set_lengths)
        if self._adapter.has_biases:
            self._add_to_bias(
                name, self._require(self._take(parts, module, "lora_B.bias"), base.shape[:1]), scale
            )

    def _add_to_bias(self, name: str, bias: Weight, scale: float) -> None:
        def add(values: Floats, rows: range) -> None:
            values += scale * bias.read(rows.start, rows.stop)

        name = name.removesuffix("weight") + "bias"
        base = self._find(name, bias) if name in self._names else None
        self._change(name, base, base or bias, add)

    def _add_to_embedding(self, name: str, module: str, parts: dict[str, Weight]) -> None:
        """Its outputs are its columns."""
        a, b = self._take(parts, module, "lora_embedding_A"), self._take(parts, module, "lora_embedding_B")
        base = self._matrix(name, a)
        scale = self._factors(module, a, b, *base.shape[::-1])
        self._change(name, base, base, LowRank(self._whole, a, b, scale, is_table=True))
        if magnitudes := self._magnitudes(module, parts, base.shape[1]):
            summed = self._find(name, a)
            self._change(name, summed, summed, ColumnScaling(summed, magnitudes))

    def _set_rows(self, name: str, module: str, rows: Weight) -> None:
        base = self._matrix(name, rows)
        self._require(rows, (max(rows.shape[:1], default=0), base.shape[1]))
        tokens = np.array(self._adapter.trained_tokens(module, rows.shape[0], base.shape[0]), np.intp)

        def put(values: Floats, part: range) -> None:
            if (inside := (part.start <= tokens) & (tokens < part.stop)).any():
                values[tokens[inside] - part.start] = self._whole(rows)[inside]

        self._change(name, base, base, put)

    def _add_to_experts(self, module: str, parts: dict[str, Weight]) -> None:
        """A stack has one pair: A is [experts * rank, inputs], and B is [outputs, rank * experts].

        Only their shapes tell which of a layer's two stacks they are for.
        """
        a, b = self._take(parts, module, "lora_A"), self._take(parts, module, "lora_B")
        updates: list[list[tuple[str, Change]]] = []
        for stack in ("gate_up_proj", "up_proj", "down_proj"):
            places = list(self._places_in_stack(_usual_name(module), stack))
            if not places or not is_named(f"{module}.{stack}", self._adapter.parameters):
                continue
            shape = self._find(places[-1][0], a).shape
            count, outputs = (shape[0] if len(shape) == 3 else places[-1][1] + 1), places[-1][2] + shape[-2]
            if (a.shape[1:], b.shape) == (shape[-1:], (outputs, *a.shape[:1])) and a.shape[0] % count == 0:
                scale = self._adapter.scale(f"{module}.{stack}", a.shape[0] // count)
                update = partial(ExpertUpdate, self._whole, a, b, scale, count)
                updates.append([(name, update(expert, row, shape[-2])) for name, expert, row in places])
        if len(updates) != 1:
            fits = "both stacks" if updates else "neither stack"
            raise self._misfit(a, f"fits {fits} of the layer's experts")
        for name, change in updates[0]:
            base = self._find(name, a)
            self._change(name, base, base, change)

    def _places_in_stack(self, module: str, stack: str) -> Iterator[tuple[str, int, int]]:
        """The weights that make it up, each with its first expert and its first row in that."""
        if (name := f"{module}.{stack}") in self._names:
            yield name, 0, 0
            return
        expert = 0
        while f"{module}.{expert}.down_proj.weight" in self._names:
            first_row = 0
            for part in ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,):
                if (name := f"{module}.{expert}.{part}.weight") in self._names:
                    yield name, expert, first_row
                    first_row += self._weights[self._names[name]].row_count
            expert += 1

    def _require(self, tensor: Weight, shape: tuple[int, ...]) -> Weight:
        if tensor.shape != shape:
            raise self._misfit(tensor, f"has shape {list(tensor.shape)}, but the model needs {list(shape)}")
        return tensor

    def _misfit(self, tensor: Weight, finding: str) -> FormatError:
        return FormatError(
            f"{tensor.path}: tensor {tensor.name[:150]!r} {finding}. Check that the adapter was trained "
            "on this model, or merge it with PEFT's merge_and_unload."
        )


def _are_equal(first: Weight, second: Weight) -> bool:
    """But for the rounding of one product computed in two ways."""
    if replace(first, name=second.name) == second:
        return True
    if first.shape != second.shape:
        return False
    for weight in (first, second):
        weight.check(weight.shape)
    return all(
        np.allclose(first.read(rows.start, rows.stop), second.read(rows.start, rows.stop), 1e-6, 1e-6)
        for rows in row_ranges(range(first.row_count), first.row_size)
    )


def _usual_name(name: str) -> str:
    name = plain_name(name)
    for pattern, usual in _RENAMINGS:
        name = re.sub(pattern, usual, name)
    return name
