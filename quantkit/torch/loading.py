"""Builds a transformers model with no weights, and puts a GGUF file's in their places."""

import os
from importlib.util import find_spec
from typing import Any

import torch

from quantkit.convert.export.model import described_model, generation_settings, refuse_left_over
from quantkit.errors import ArgumentError, DeviceError, UnsupportedError
from quantkit.format import GGUFFile, open_gguf
from quantkit.graph.derived import tensor_of
from quantkit.kernels.backends import Choice, asked_choice
from quantkit.kernels.proof import proven_for
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial
from quantkit.notices import no_notices
from quantkit.runtime.engine import Engine
from quantkit.sources.resolve import resolve_model
from quantkit.text.tokenizer import Tokenizer
from quantkit.torch.filling import Filler
from quantkit.torch.tensors import Tensors


def load(
    model: str | os.PathLike[str], device: str | torch.device = "cpu", dtype: torch.dtype = torch.float32
) -> Any:
    """Any form of MODEL as a frozen transformers model for causal LM, whose matrices stay packed.

    `dtype` is that of the activations, and of the few weights that are not packed.
    """
    if find_spec("transformers") is None:
        raise UnsupportedError('This needs transformers. In the clone, run: pip install ".[transformers]"')
    from transformers import AutoConfig, AutoModelForCausalLM

    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ArgumentError(f"dtype is {dtype!r}. Give torch.float32, torch.bfloat16 or torch.float16.")
    device = _checked_device(device)
    file = open_gguf(resolve_model(model, check=_precheck))
    engine, decoder, described = described_model(file)
    model_type = described.model_type
    if device.type == "cuda":
        _prove(Choice("cuda", device.index), engine)
    tokenizer = Tokenizer(file)
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **described.arguments, **ids), dtype=dtype
        )
    tensors = Tensors(file, decoder)
    with file.reading():
        Filler(tensors, decoder, device, dtype).fill(built, described)
    refuse_left_over(engine, tensors.used)
    if empty := [
        name for name, tensor in (*built.named_parameters(), *built.named_buffers()) if tensor.is_meta
    ]:
        raise UnsupportedError(
            f"This version of transformers has a {model_type} with {empty[0]}, for which {file.path} has no "
            'weights. Install the one that pip install ".[transformers]" gives.'
        )
    for name, value in generation_settings(file, tokenizer).items():
        setattr(built.generation_config, name, value)
    return built.requires_grad_(False).eval()


def _precheck(headers: GGUFFile) -> None:
    with no_notices():
        described_model(headers)


def _prove(choice: Choice, engine: Engine) -> None:
    """Now, since the operators would leave a GPU that fails for the CPU, and this one was asked for."""
    tensors = [tensor_of(engine.file, name) for node in engine.recording.nodes for name in node.weights]
    types = [tensor.ggml_type for tensor in tensors if len(tensor.shape) > 1]
    for trial in (DequantizeTrial, MatmulTrial):
        proven_for(choice, trial, *types)


def _checked_device(device: str | torch.device) -> torch.device:
    choice = asked_choice(str(device), "auto")
    if choice is None:
        raise ArgumentError("A torch model lies on one device. Give cpu or cuda[:N].")
    if choice.ordinal is not None and not torch.cuda.is_available():
        raise DeviceError("This build of torch cannot use the GPU. Install one with CUDA, or use the CPU.")
    return torch.device(choice.device)
