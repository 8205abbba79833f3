"""How a text's final hidden states become one vector or score, for encoders and decoders alike."""

from dataclasses import dataclass
from typing import Any

from quantkit import graph
from quantkit.checks import POOLINGS
from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.format.unused_keys import unhonoured
from quantkit.graph import Node, Ops
from quantkit.graph.hadamard import Hadamard
from quantkit.graph.recording import Architecture
from quantkit.models.config import Config

DENSE = ("dense_2", "dense_3")
"""sentence-transformers' dense modules, as llama.cpp names them."""
ACTIVATION_KEY = "quantkit.{}.activation"
"""Of a dense module. llama.cpp knows only linear ones."""
_OUTPUTS = ("output.weight", "token_embd.weight")
_CLASSIFIER = ("cls", "cls.output")


@dataclass(frozen=True)
class Projection:
    name: str
    activation: str = "none"


@dataclass(frozen=True)
class Pooling:
    kind: str
    """One of POOLINGS. It is none for an encoder whose file does not say."""
    rows: str
    """Which states it takes: mean, cls or last."""
    projections: tuple[Projection, ...]
    width: int
    """Of the result."""
    is_optional: bool
    """Whether the model could generate text instead."""


class _WithoutLogits:
    """A model that ends with what its output matrix would multiply, if it has one."""

    def __init__(self, model: Architecture) -> None:
        self._model, self.vocabulary = model, model.vocabulary  # which is asked for at every token

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def head(self, ops: Ops, x: Node) -> Node:
        output = self._model.head(ops, x)
        products = (n for n in reversed(graph.in_order(output)) if isinstance(n, graph.Matmul))
        states = next((product.x for product in products if product.weight in _OUTPUTS), output)
        return states.x if isinstance(states, Hadamard) else states


def pooled(
    architecture: Architecture, config: Config, ops: Ops, asked: str | None
) -> tuple[Architecture, Pooling | None]:
    """The model as it is to run. Without a pooling, it generates text.

    `asked` is one of POOLINGS, or auto for the file's. With None a decoder generates if its tensors allow it.
    """
    is_encoder = getattr(architecture, "is_encoder", False)
    has_classifier = any(ops.has(f"{name}.weight") for name in _CLASSIFIER)
    only_pools = is_encoder or has_classifier or any(ops.has(f"{name}.weight") for name in DENSE)
    kind = (asked or ("auto" if only_pools else "none")).lower()
    if kind == "auto":
        kind = "rank" if has_classifier else _stated(config, "pooling_type")
    if kind == "none" and not only_pools:
        return architecture, None
    if kind == "rank" and not has_classifier:
        raise ArgumentError(
            f"{config.file.path} has no classifier, so it cannot rerank. Use a reranker, or another pooling."
        )
    rows, projections = kind, [Projection(name, _dense_activation(config, name)) for name in DENSE]
    if kind == "rank":
        if is_encoder and not all(ops.has(f"{name}.weight") for name in _CLASSIFIER):
            # A whole head has two matrices. Of BERT's, the last one alone is kept, under either name.
            raise UnsupportedError(
                f"{config.file.path} lacks its classifier's pooler, which llama.cpp's converter drops, so "
                "its scores would be wrong. Give the model's checkpoint instead, as a folder or OWNER/REPO."
            )
        is_mean = _stated(config, "classifier.pooling_type") == "mean"
        rows = "mean" if is_mean else "cls" if is_encoder else "last"
        projections = [Projection("cls", _classifier_activation(config)), Projection("cls.output")]
    else:
        ops.skip("cls.")
    projections = [one for one in projections if ops.has(f"{one.name}.weight")]
    width = config.count("embedding_length")  # a model's own width counts all its residual streams
    for one in projections:
        width = _checked(config, ops, one.name, width)
    return _WithoutLogits(architecture), Pooling(kind, rows, tuple(projections), width, not only_pools)


def _stated(config: Config, key: str) -> str:
    value = config.count(key, 0, low=-1, high=2**32 - 1)
    if len(POOLINGS) <= value < 2**32 - 1:
        raise unhonoured(config.file, f"{config.file.architecture}.{key}")
    return POOLINGS[value] if 0 < value < len(POOLINGS) else "none"  # -1 is "not set", in either width


def _classifier_activation(config: Config) -> str:
    config.expect("classifier.activation", "tanh", "relu")
    return config.file.get(f"{config.file.architecture}.classifier.activation", str, "tanh")


def _dense_activation(config: Config, name: str) -> str:
    if (activation := config.file.get(ACTIVATION_KEY.format(name), str, "none")) not in ("none", "tanh"):
        raise unhonoured(config.file, ACTIVATION_KEY.format(name))
    return activation


def _checked(config: Config, ops: Ops, name: str, columns: int) -> int:
    """Gives the projection's rows."""
    rows = max(config.file.tensors[f"{name}.weight"].size // columns, 1)
    ops.checked(f"{name}.weight", rows, columns)
    if ops.has(f"{name}.bias"):
        ops.checked(f"{name}.bias", rows)
    return rows
