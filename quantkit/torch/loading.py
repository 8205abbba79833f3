"""Builds a transformers model with no weights, and puts a GGUF file's in their places."""

import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from quantkit import api
from quantkit.errors import ArgumentError, DeviceError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph.derived import tensor_of
from quantkit.kernels.backends import Choice, asked_choice
from quantkit.kernels.proof import proven_for
from quantkit.kernels.trials import DequantizeTrial, MatmulTrial
from quantkit.models.decoder import Decoder
from quantkit.reference.decode import decode
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.settings import Settings
from quantkit.text.tokenizer import Tokenizer
from quantkit.torch.configs import describe
from quantkit.torch.modules import Embedding, Experts, Linear, SideBySide, Stack

# For the name of a layer's tensor, the modules that may take it. The first that the layer has does.
_PLACES = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"attn_{role}": f"self_attn.{role}_proj" for role in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{role}_norm": f"self_attn.{role}_norm" for role in ("q", "k")},
    **{f"attn_{role}_norm": f"self_attn.{role}_layernorm" for role in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "mlp.gate block_sparse_moe.router",
    **{f"ffn_{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
    **{f"ffn_{role}_shexp": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up")},
    "ffn_down_shexp": "mlp.shared_experts.down_proj shared_mlp.output_linear",
}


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
    file = api.open(model)
    engine = Engine(file, Settings(device="cpu"))  # which checks every tensor
    decoder = engine.architecture
    assert isinstance(decoder, Decoder)
    model_type, arguments = describe(file, decoder)
    if device.type == "cuda":
        _prove(Choice("cuda", device.index), engine)
    tokenizer = Tokenizer(file)
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": None}
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **arguments, **ids), dtype=dtype
        )
    with file.reading():
        _Filler(file, decoder, device, dtype).fill(built)
    if empty := [
        name for name, tensor in (*built.named_parameters(), *built.named_buffers()) if tensor.is_meta
    ]:
        raise UnsupportedError(
            f"This version of transformers has a {model_type} with {empty[0]}, for which {file.path} has no "
            'weights. Install the one that pip install ".[transformers]" gives.'
        )
    built.generation_config.eos_token_id = sorted(tokenizer.stop_ids) or None
    built.generation_config.pad_token_id = tokenizer.vocabulary.roles.get("padding", tokenizer.eos_id)
    _set_sampling(built.generation_config, file)
    return built.requires_grad_(False).eval()


def _prove(choice: Choice, engine: Engine) -> None:
    """Now, since the operators would leave a GPU that fails for the CPU, and this one was asked for."""
    tensors = [tensor_of(engine.file, name) for node in engine.recording.nodes for name in node.weights]
    types = [tensor.ggml_type for tensor in tensors if len(tensor.shape) > 1]
    for trial in (DequantizeTrial, MatmulTrial):
        proven_for(choice, trial, *types)


def _set_sampling(config: Any, file: GGUFFile) -> None:
    """Only what the file states: the other defaults stay those of transformers."""
    sampling = Sampling.of_file(file)
    config.suppress_tokens = list(sampling.suppressed) or None
    if "general.sampling.penalty_repeat" in file.metadata:
        config.repetition_penalty = sampling.repeat_penalty
    for key, name in {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}.items():
        if f"general.sampling.{key}" in file.metadata and sampling.temperature > 0:
            config.do_sample = True
            setattr(config, name, getattr(sampling, name))


def _checked_device(device: str | torch.device) -> torch.device:
    choice = asked_choice(str(device), "auto")
    if choice is None:
        raise ArgumentError("A torch model lies on one device. Give cpu or cuda[:N].")
    if choice.ordinal is not None and not torch.cuda.is_available():
        raise DeviceError("This build of torch cannot use the GPU. Install one with CUDA, or use the CPU.")
    return torch.device(choice.device)


class _Filler:
    def __init__(self, file: GGUFFile, decoder: Decoder, device: torch.device, dtype: torch.dtype) -> None:
        self._file, self._decoder, self._device, self._dtype = file, decoder, device, dtype
        self._is_gemma = file.architecture == "gemma3"

    def fill(self, model: Any) -> None:
        body, scale = model.model, self._decoder.width**0.5 if self._is_gemma else 1.0
        body.embed_tokens = Embedding(*self._packed("token_embd"), scale=scale).to(self._dtype)
        if self._has("output"):
            model.lm_head = self._linear("output")
        else:
            model.lm_head = Linear(body.embed_tokens.weight, body.embed_tokens.type_name)
        self._put(body, "norm", "output_norm")
        self._set_rotation(body, model.config)
        for index, layer in enumerate(body.layers):
            self._fill_layer(layer, f"blk.{index}.")

    def _fill_layer(self, layer: Any, prefix: str) -> None:
        paths = dict(layer.named_modules())

        def place(candidates: str) -> str | None:
            return next(filter(paths.__contains__, candidates.split()), None)

        layer.self_attn.scaling = self._decoder.score_scale
        for name, candidates in _PLACES.items():
            if self._has(prefix + name) and (path := place(candidates)):
                self._put(layer, path, prefix + name)
        if path := place("mlp.experts block_sparse_moe.experts"):
            stacks = (Stack(*self._packed(f"{prefix}ffn_{role}_exps")) for role in ("gate", "up", "down"))
            layer.set_submodule(path, Experts(*stacks))
        if path := place("shared_mlp.input_linear"):
            layer.set_submodule(
                path, SideBySide(self._linear(f"{prefix}ffn_{r}_shexp") for r in ("gate", "up"))
            )
        if hasattr(paths.get("mlp.gate"), "e_score_correction_bias"):
            name = prefix + "exp_probs_b.bias"
            bias = (
                self._values(name) if name in self._file.tensors else np.zeros(len(paths["mlp.gate"].weight))
            )
            paths["mlp.gate"].e_score_correction_bias = self._tensor(bias, torch.float32)
        if self._has(prefix + "attn_k_b"):
            layer.self_attn.kv_b_proj = self._joined_heads(prefix)

    def _put(self, parent: nn.Module, path: str, name: str) -> None:
        module = parent.get_submodule(path)
        if isinstance(module, nn.Linear):
            parent.set_submodule(path, self._linear(name))
            return
        values = self._values(f"{name}.weight").reshape(module.weight.shape)
        # Gemma's norms add one to their weights, which a GGUF file holds with it added.
        module.weight = nn.Parameter(
            self._tensor(values - 1 if self._is_gemma else values, module.weight.dtype)
        )
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = self._decoder.epsilon

    def _linear(self, name: str) -> Linear:
        data, type_name = self._packed(name)
        has_bias = f"{name}.bias" in self._file.tensors
        bias = self._tensor(self._values(f"{name}.bias").ravel(), self._dtype) if has_bias else None
        rope, size = self._decoder.rope, self._decoder.key_size
        if name.endswith((".attn_q", ".attn_k")) and not (rope.neox or rope.last):
            # These files have each rotated pair side by side, and transformers half a head apart.
            order = torch.arange(len(data)).reshape(-1, size // 2, 2).transpose(1, 2).reshape(-1)
            data, bias = data[order], None if bias is None else bias[order]
        return Linear(data, type_name, bias)

    def _joined_heads(self, prefix: str) -> Linear:
        """The file has the keys' part transposed, so its blocks run the wrong way to stay packed."""
        keys, values = (self._values(f"{prefix}attn_{role}_b.weight") for role in "kv")
        both = np.concatenate([keys.swapaxes(-1, -2), values], axis=-2).astype(np.float16)
        return Linear(self._tensor(both.reshape(-1, both.shape[-1]).view(np.uint8)), "F16")

    def _set_rotation(self, body: Any, config: Any) -> None:
        """The runtime's frequencies cover every kind of scaling, a file's own table included."""
        rotary = body.rotary_emb
        kinds = [f"{kind}_" for kind in config.layer_types] if self._is_gemma else [""]
        for layer, kind in enumerate(kinds):
            rope, _ = self._decoder.rope_and_window(layer)
            setattr(rotary, f"{kind}attention_scaling", rope.magnitude)
            for name in ("inv_freq", "original_inv_freq"):
                setattr(rotary, kind + name, self._tensor(rope.frequencies, torch.float32))

    def _has(self, name: str) -> bool:
        return f"{name}.weight" in self._file.tensors

    def _packed(self, name: str) -> tuple[torch.Tensor, str]:
        tensor = self._file.tensors[f"{name}.weight"]
        data = self._tensor(tensor.data)
        tensor.release()
        return data, tensor.type

    def _values(self, name: str) -> NDArray[Any]:
        return decode(self._file.tensors[name].data, self._file.tensors[name].ggml_type)

    def _tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(array, dtype=dtype, device=self._device)
