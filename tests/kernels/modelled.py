"""Runs the kernels of wider x86 CPUs on any with AVX2: `QUANTKIT_TEST_CPU=vbmi pytest ...`.

Each kernel is compiled for the real CPU, where a missing instruction would abort LLVM, and then again with
the functions of `instructions.py` and `matrix_unit.py`. Processes that a test starts still see the host.
"""

import hashlib
from functools import cache
from pathlib import Path
from unittest import mock

from quantkit.forking import NO_FORK
from quantkit.kernels.cpu import amx
from quantkit.kernels.cpu.compiler import jit, target
from tests.kernels import instructions, matrix_unit

AVX2 = frozenset({"avx", "avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
VBMI = AVX512 | {"avx512vbmi", "avx512bitalg"}
MODELS = {
    "avx-vnni": ("alderlake", AVX2 | {"avxvnni"}),
    "avx512": ("cascadelake", AVX512),
    "vbmi": ("znver4", VBMI | {"avx512bf16"}),
    "amx": ("sapphirerapids", VBMI | {"amx-tile", "amx-int8"}),
}

_real_compile, _real_digest = jit.Kernel.compile, jit._source_digest
_target_named = target._target_named.__wrapped__


def _compile(kernel, wanted, *arguments):
    if wanted != target.current_target() or not wanted.has_vnni:
        return _real_compile(kernel, wanted, *arguments)
    source = str(kernel._trace(wanted, *arguments))
    with NO_FORK:
        jit._object_file(source, wanted)
    if "tilecfg" in source:
        with mock.patch.object(amx, "run", matrix_unit.run):
            source = str(kernel._trace(wanted, *arguments))
    with NO_FORK:
        return jit._object_file(instructions.defined(source), target.Target(wanted.triple, "x86-64", AVX2))


def model_cpu(name, monkeypatch):
    modelled = target.Target(target.current_target().triple, *MODELS[name])
    models = b"".join(Path(module.__file__).read_bytes() for module in (instructions, matrix_unit))
    digest = _real_digest() + hashlib.sha256(models).hexdigest()
    monkeypatch.delenv("QUANTKIT_CPU", raising=False)
    monkeypatch.setattr(target, "_host", lambda: modelled)
    monkeypatch.setattr(target, "_target_named", cache(_target_named))
    monkeypatch.setattr(jit, "_source_digest", lambda: digest)
    monkeypatch.setattr(jit.Kernel, "compile", _compile)
