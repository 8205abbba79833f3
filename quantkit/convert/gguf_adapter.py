"""Reads a LoRA adapter in llama.cpp's format: `NAME.lora_a` and `NAME.lora_b` for each matrix."""

import math
from functools import partial

from quantkit.convert.changes import EMBEDDING, Changes, Floats, Update, misfit
from quantkit.errors import FormatError, UnsupportedError
from quantkit.format import GGUFFile, Tensor, open_gguf
from quantkit.graph.low_rank import factor_names
from quantkit.reference.decode import decode
from quantkit.runtime.options.adapters import ScaledAdapter

# The last two only tell a server's users what the adapter is for.
_KNOWN_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix")


def read_gguf_adapter(adapter: ScaledAdapter, model: GGUFFile) -> Changes:
    file = open_gguf(adapter.path)
    _check_keys(file, model)
    alpha, changes = file.get("adapter.lora.alpha", float, 0.0), Changes()
    if not (math.isfinite(alpha) and file.tensors):
        raise _damaged(file, "it has no tensors, or its alpha is not a number")
    for name, tensor in file.tensors.items():
        _ = tensor.ggml_type  # refuses what cannot be decoded
        target = name.rpartition(".")[0]
        if name.endswith("_norm.weight"):
            changes.whole.append((tensor, file.path))
        elif name not in (pair := factor_names(target)) or not file.tensors.keys() >= set(pair):
            raise _damaged(file, f"{name[:100]} is not one of a pair of lora_a and lora_b")
        elif name == pair[0]:
            changes.updates.append(_update(file, target, alpha, adapter.scale))
    return changes


def _check_keys(file: GGUFFile, model: GGUFFile) -> None:
    if file.metadata.get("general.type") != "adapter":
        raise FormatError(
            f"{file.path} is not an adapter: its general.type does not say so. Give --lora a file from "
            "llama.cpp's convert_lora_to_gguf.py, or a PEFT folder."
        )
    strays = [key for key in file.metadata if key.startswith("adapter.") and key not in _KNOWN_KEYS]
    if (kind := file.get("adapter.type", str, "lora")).lower() != "lora" or strays:
        feature = strays[0] if strays else f"adapter.type = {kind}"
        raise UnsupportedError(
            f"{file.path} has {feature[:80]}, which quantkit cannot apply. Use a plain LoRA."
        )
    if file.architecture != model.architecture:
        finding = f"its architecture is {file.architecture!s:.60}, and the model's is {model.architecture}"
        raise misfit(file.path, model, finding)


def _update(file: GGUFFile, name: str, alpha: float, strength: float) -> Update:
    a, b = (file.tensors[each] for each in factor_names(name))
    # An embedding's are [tokens, rank] and [width, rank], so that both are read by rows.
    is_table = name == EMBEDDING
    left, right = (a, b) if is_table else (b, a)
    right_shape = right.shape[::-1] if is_table else right.shape
    if len(left.shape) < 2 or right_shape[:-1] != (*left.shape[:-2], left.shape[-1]) or not a.size * b.size:
        raise _damaged(file, f"the factors of {name[:100]}, {list(a.shape)} and {list(b.shape)}, do not fit")
    rank, shape = left.shape[-1], (*left.shape[:-1], right_shape[-1])
    factors = partial(_values, file, left, False), partial(_values, file, right, is_table)
    return Update(name, shape, rank, *factors, strength * (alpha / rank if alpha else 1), file.path)


def _values(file: GGUFFile, tensor: Tensor, transposed: bool) -> Floats:
    with file.reading():
        values = decode(tensor.data, tensor.ggml_type)
    tensor.release()
    return values.T if transposed else values


def _damaged(file: GGUFFile, finding: str) -> FormatError:
    return FormatError(f"{file.path} is damaged: {finding}. Download or convert the adapter again.")
