"""`python -m tests.libllama_samplers` applies llama.cpp's samplers to the cases that it reads as JSON."""

import ctypes
import json
import sys
from ctypes import POINTER, byref, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from tests.libllama import _structure


class _Token(ctypes.Structure):
    _fields_ = (("id", c_int32), ("logit", c_float), ("p", c_float))


class _Tokens(ctypes.Structure):
    _fields_ = (("data", POINTER(_Token)), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def main(library, header, model, cases):
    """A case is a sampler's name, its arguments, a history and logits. It gives the logits that are left."""
    llama, declarations = ctypes.CDLL(library), Path(header).read_text(encoding="utf-8")

    def call(name, *arguments, result=c_void_p):
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        return c_void_p(function(*arguments)) if result is c_void_p else function(*arguments)

    def converted(value):
        if isinstance(value, list):
            return (c_char_p * len(value))(*map(str.encode, value))
        return {float: c_float, int: c_int64, str: lambda text: text.encode()}[type(value)](value)

    params = call("model_default_params", result=_structure(declarations, "llama_model_params"))
    params.vocab_only = True
    vocabulary = call("model_get_vocab", call("model_load_from_file", model.encode(), params))
    wants_context = "n_ctx_train" in declarations.partition("llama_sampler_init_dry(")[2].partition(";")[0]
    for name, arguments, history, logits in cases:
        first = [vocabulary] * (name in ("dry", "grammar", "infill")) + [4096] * (
            name == "dry" and wants_context
        )
        sampler = call(f"sampler_init_{name}", *first, *map(converted, arguments))
        for token in history:
            call("sampler_accept", sampler, token)
        data = (_Token * len(logits))(*[(token, logit, 0) for token, logit in enumerate(logits)])
        call("sampler_apply", sampler, byref(tokens := _Tokens(data, len(logits), -1, False)))
        yield sorted((one.id, one.logit) for one in tokens.data[: tokens.size] if one.logit > -1e38)


if __name__ == "__main__":
    print(json.dumps(list(main(**json.load(sys.stdin)))))
