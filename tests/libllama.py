"""The process behind `LlamaCpp.logits`: `python libllama.py REQUEST.json` writes raw float32 logits."""

import ctypes
import json
import os
import re
import sys
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

_BATCH = 512
_SCALARS: dict[str, Any] = {
    "bool": c_bool,
    "enum": c_int32,
    "float": c_float,
    "int32_t": c_int32,
    "int64_t": c_int64,
    "size_t": c_size_t,
    "uint32_t": c_uint32,
}


def _structure(header: str, name: str) -> Any:
    """Read a struct's layout from llama.h: it is passed by value, and changes between releases."""
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", header)
    (body,) = re.findall(rf"struct {name} \{{(.*?)\}}", code, re.DOTALL)
    fields = []
    for declaration in body.split(";")[:-1]:
        kind, *_, field = re.findall(r"\w+", declaration)
        is_pointer = "*" in declaration or kind.endswith("_callback")
        fields.append((field, c_void_p if is_pointer else _SCALARS[kind]))
    # With no slots, setting a field that this release lacks is an error instead of doing nothing.
    return type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


def write_logits(
    library: str,
    header: str,
    model: str,
    tokens: list[int],
    settings: dict[str, float],
    adapters: dict[str, float],
    output: str,
) -> None:
    llama = ctypes.CDLL(library)
    declarations = Path(header).read_text(encoding="utf-8")

    def call(name: str, result: Any, *args: Any) -> Any:
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        value = function(*args)
        if result is not c_void_p:
            return value
        return c_void_p(value) if value else sys.exit(f"llama_{name} failed")

    call("backend_init", None)
    model_params = call("model_default_params", _structure(declarations, "llama_model_params"))
    model_params.n_gpu_layers = 0
    weights = call("model_load_from_file", c_void_p, c_char_p(os.fsencode(model)), model_params)
    vocab_size = call("vocab_n_tokens", c_int32, call("model_get_vocab", c_void_p, weights))

    params = call("context_default_params", _structure(declarations, "llama_context_params"))
    sizes = {"n_ctx": len(tokens), "n_batch": _BATCH, "n_ubatch": _BATCH}
    for field, value in {**sizes, "offload_kqv": False, "op_offload": False, **settings}.items():
        setattr(params, field, value)
    context = call("init_from_model", c_void_p, weights, params)

    if count := len(adapters):
        loaded = [call("adapter_lora_init", c_void_p, weights, os.fsencode(path)) for path in adapters]
        scales = (c_float * count)(*adapters.values())
        call("set_adapters_lora", c_int32, context, (c_void_p * count)(*loaded), c_size_t(count), scales)

    batch_type = _structure(declarations, "llama_batch")
    with open(output, "wb") as file:
        for start in range(0, len(tokens), _BATCH):
            part = tokens[start : start + _BATCH]
            ids, wanted = (c_int32 * len(part))(*part), (c_bool * len(part))(*[True] * len(part))
            batch = call("batch_get_one", batch_type, ids, len(part))
            batch.logits = ctypes.addressof(wanted)
            if status := call("decode", c_int32, context, batch):
                sys.exit(f"llama_decode failed with {status}")
            for row in range(len(part)):
                file.write(call("get_logits_ith", POINTER(c_float * vocab_size), context, row).contents)


if __name__ == "__main__":
    write_logits(**json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
