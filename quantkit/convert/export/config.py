"""A file's config.json, and the layout that conversion gives a checkpoint which has it.

It is proved by converting it: the model that comes back must attend and rotate as the file's does.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TENSOR_NAMES, GGUFWriter

from quantkit.convert.export.rope import rope_settings
from quantkit.convert.families import family_of
from quantkit.convert.matching import expected_tensors
from quantkit.errors import FormatError, UnsupportedError
from quantkit.format import GGUFFile, TensorSource
from quantkit.format.headers_only import header_of
from quantkit.format.output import Output
from quantkit.format.tensor import MadeTensor
from quantkit.graph import Ops
from quantkit.models import architecture_of
from quantkit.models.config import Config
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.settings import Settings
from quantkit.models.mapping.slots import TensorMap
from quantkit.models.mapping.torch_model import TorchModel
from quantkit.notices import no_notices
from quantkit.reference.types import type_named
from quantkit.runtime.options.settings import Settings as RunSettings

_BIASES = {"attention_bias": r"attn_(q|k|v|qkv|output)", "mlp_bias": r"ffn_(gate|up|down)"}
_NUMBERS = {
    "score_scale": "scale of attention's scores",
    "score_cap": "cap on attention's scores",
    "logit_cap": "cap on the logits",
    "residual_scale": "scale of the residual branches",
    "epsilon": "epsilon of the norms",
}


def config_and_layout(file: GGUFFile, described: TorchModel) -> tuple[dict[str, Any], TensorMap]:
    config, model = _read(file)
    values = {"model_type": described.model_type, **described.arguments, **rope_settings(config, described)}
    for key, matrices in _BIASES.items():
        values[key] = any(re.fullmatch(rf"blk\.\d+\.{matrices}\.bias", name) for name in file.tensors)
    if values["attention_bias"] and described.model_type == "mixtral":  # transformers would drop them
        raise unwritable(file, "transformers' Mixtral has no place for its attention biases")
    values = plain_json(values)
    try:
        architecture, family, settings = family_of(Settings(Path("its config.json"), values))
        settings, writer = settings.changed(family.shown_by(())), GGUFWriter(None, architecture)
        layout = family.describe(settings, writer)
    except (FormatError, UnsupportedError) as error:  # whose remedy is for a checkpoint
        raise unwritable(file, str(error).partition(". ")[0]) from error
    if what := _difference(model, _read(_converted(file, writer, layout, settings))[1]):
        raise unwritable(file, f"the config.json of a {described.model_type} cannot state its {what}")
    classes = [family.classes[family.model_types.index(described.model_type)]]
    return {"architectures": classes} | values, layout


def plain_json(values: dict[str, Any]) -> dict[str, Any]:
    """As a reader will get them, and with 1e-05 for the float32 that is nearest to it."""

    def shortest(text: str) -> float:
        return float(str(single)) if float(single := np.float32(text)) == float(text) else float(text)

    plain: dict[str, Any] = json.loads(json.dumps(values), parse_float=shortest)
    return plain


def unwritable(file: GGUFFile, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file.path} cannot be written as a checkpoint: {cause}. Write a .gguf or .safetensors file."
    )


def _read(file: GGUFFile) -> tuple[Config, Decoder]:
    with no_notices():
        model = architecture_of(file)(config := Config(file, RunSettings(device="cpu")), Ops(file))
        _ = config.scaling
    assert isinstance(model, Decoder)
    return config, model


def _converted(file: GGUFFile, writer: GGUFWriter, layout: TensorMap, settings: Settings) -> GGUFFile:
    """The header that converting the checkpoint would give."""
    tensors = [
        TensorSource(name, type_named("F32"), match.slot.shape, tuple)
        for name, match in expected_tensors(layout, settings).items()
    ]
    (laid_out,) = Output(Path(file.path.name)).lay_out(writer.kv_data[0], tensors)
    return header_of(laid_out).with_tensors(
        MadeTensor(f"{TENSOR_NAMES[kind]}.weight", table.shape, table.copy)
        for kind, table in layout.computed.items()
    )


def _difference(model: Decoder, other: Decoder) -> str | None:
    for name, words in _NUMBERS.items():
        if not math.isclose(getattr(model, name), getattr(other, name), rel_tol=1e-5):
            return words
    for index in range(model.layer_count):
        (rope, window), (other_rope, other_window) = (
            model.rope_and_window(index),
            other.rope_and_window(index),
        )
        if window != other_window:
            return "sliding window"
        own, others = (np.append(one.frequencies, one.magnitude) for one in (rope, other_rope))
        if own.shape != others.shape or not np.allclose(own, others, rtol=1e-4, atol=1e-20):
            return "RoPE frequencies"
    return None
