"""libllama's pooled results. llama-embedding prints through a log that may lose its end at exit."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path

import numpy as np

from tests.libllama import _structure
from tests.llama_cpp import CHECKOUT

_ROOM = 512


def their_results(llama_cpp, path, texts, width, pooling=-1):
    """[texts, width], not normalized, with its own tokenizer. `pooling` is a `pooling_type`."""
    header = llama_cpp.prefix / "include" / "llama.h"
    request = [str(llama_cpp.library("llama")), str(header), str(path), texts, width, pooling]
    command = [sys.executable, "-m", __name__, json.dumps(request)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return np.array(json.loads(done.stdout))


def _results(library, header, path, texts, width, pooling):
    llama, declarations = ctypes.CDLL(library), Path(header).read_text(encoding="utf-8")

    def call(name, result, *arguments):
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        return (c_void_p(value) if value else sys.exit(f"{name} failed")) if result is c_void_p else value

    call("backend_init", None)
    options = call("model_default_params", _structure(declarations, "llama_model_params"))
    options.n_gpu_layers = 0
    model = call("model_load_from_file", c_void_p, c_char_p(os.fsencode(path)), options)
    options = call("context_default_params", _structure(declarations, "llama_context_params"))
    options.n_ctx = options.n_batch = options.n_ubatch = _ROOM
    options.n_threads = options.n_threads_batch = 1
    options.embeddings, options.pooling_type, options.flash_attn_type = True, pooling, 0
    vocabulary, ids = call("model_get_vocab", c_void_p, model), (c_int32 * _ROOM)()
    for text in map(str.encode, texts):
        context = call("init_from_model", c_void_p, model, options)
        count = call("tokenize", c_int32, vocabulary, text, len(text), ids, _ROOM, True, True)
        batch = call("batch_get_one", _structure(declarations, "llama_batch"), ids, count)
        assert call("decode", c_int32, context, batch) == 0
        yield call("get_embeddings_seq", POINTER(c_float), context, 0)[:width]
        call("free", None, context)


if __name__ == "__main__":
    print(json.dumps(list(_results(*json.loads(sys.argv[1])))))
