"""Granite 4 with Mamba-2 in some of its blocks, with or without experts."""

from dataclasses import replace

from gguf import GGUFWriter

from quantkit.models.granite.checkpoint import GRANITE_4, attending_layers, describe_dense_4
from quantkit.models.granitemoe.checkpoint import describe_sparse_4
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import TensorMap


def _describe(config: Settings, writer: GGUFWriter) -> TensorMap:
    return (describe_sparse_4 if config.count("num_local_experts") else describe_dense_4)(config, writer)


FAMILIES = [replace(GRANITE_4, describe=_describe, takes=lambda config: not all(attending_layers(config)))]
