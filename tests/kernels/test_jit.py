"""The kernel cache, and compiling for CPUs that are not at hand."""

import os
import subprocess
import sys

import numpy as np
import pytest

import quantkit
from quantkit.kernels.cpu import attention, experts, matmul, recurrent
from quantkit.kernels.cpu.compiler.target import Target, current_target
from quantkit.kernels.cpu.parallel import replay
from quantkit.kernels.cpu.shapes import Heads, StateHeads
from quantkit.reference.kv_cache import CacheFormat
from quantkit.reference.router import Router
from quantkit.reference.types import QUANTIZED_TYPES, type_named
from tests.kernels.modelled import MODELS

SCRIPT = """
import logging, numpy, quantkit
logging.basicConfig(level="INFO")
print(quantkit.dequantize(quantkit.quantize(numpy.full(32, 8.0), "Q4_0"), "Q4_0").sum())
"""


def start(cache):
    environment = {**os.environ, "QUANTKIT_CACHE": str(cache)}
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def notices(process):
    out, err = process.communicate()
    assert (process.returncode, out) == (0, "256.0\n"), err
    return err


def test_compiling_is_announced_cached_and_repaired(tmp_path):
    cache = tmp_path / "kernel caché"
    racing = [notices(process) for process in [start(cache), start(cache)]]
    assert max(text.count("Compiling kernels") for text in racing) == 1
    assert notices(start(cache)) == ""
    for stored in (cache / "kernels").iterdir():
        stored.write_bytes(stored.read_bytes()[:-100])
    assert "Compiling kernels" in notices(start(cache))
    assert notices(start(cache)) == ""


def test_an_unwritable_cache_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert notices(start(tmp_path / "file")).count("Set QUANTKIT_CACHE") == 1


def test_an_unknown_cpu_is_refused(monkeypatch):
    monkeypatch.setenv("QUANTKIT_CPU", "pentium")
    with pytest.raises(quantkit.Error, match=r"QUANTKIT_CPU.*portable"):
        current_target()


FOREIGN = {
    "arm": Target("aarch64-unknown-linux-gnu", "generic"),
    "apple": Target("arm64-apple-darwin", "generic", frozenset({"dotprod", "i8mm", "lse"})),
    "avx-vnni-windows": Target("x86_64-pc-windows-msvc", *MODELS["avx-vnni"]),
    **{name: Target("x86_64-unknown-linux-gnu", *MODELS[name]) for name in ("avx512", "vbmi", "amx")},
}
FLOATS, WORDS, OCTETS, TABLE, NUMBERS, NUMBER = "<f4**", "<i4**", "|u1**", "<i8**", "<i8*", "<i8"


def product(ggml_type):
    x = WORDS if ggml_type.is_quantized else FLOATS
    kinds = [FLOATS, FLOATS, "<f4", x, NUMBERS, TABLE, OCTETS, *[NUMBER] * 5]
    return matmul.matmul, kinds, {"ggml_type": ggml_type, "tiled": True}


@pytest.mark.slow
@pytest.mark.parametrize("target", FOREIGN.values(), ids=FOREIGN)
def test_other_cpus_compile(target):
    attend = [FLOATS, FLOATS, OCTETS, OCTETS, NUMBERS, NUMBERS, TABLE, TABLE, NUMBERS, *[NUMBER] * 3, "<f4*"]
    heads = Heads(6, 64, 64, 64, CacheFormat(4, 64), CacheFormat(8, 64))
    route = [FLOATS, FLOATS, FLOATS, FLOATS, "<f4", TABLE, TABLE, *[NUMBERS] * 5]
    runs, shape = [FLOATS, FLOATS, TABLE, NUMBERS], {"shape": StateHeads(19, 21)}
    cases = [
        *(product(type_named(name)) for name in ("IQ4_NL", "IQ3_XXS", "BF16")),
        (attention.attend, attend, {"heads": heads, "has_sinks": False, "soft_cap": 0.0}),
        (experts.route, route, {"routing": Router(12, 3, True, 4, 2, True)}),
        (recurrent.causal_conv, [*runs, FLOATS, FLOATS, NUMBER], {"taps": 4, "silu": True}),
        (recurrent.delta_rule, [*runs, *[FLOATS] * 5, *[NUMBER] * 3, "<f4"], shape),
        (recurrent.mamba2, [*runs, *[FLOATS] * 4, "<f4*", "<f4*", NUMBER, NUMBER], shape),
        (replay.lead, [NUMBERS, TABLE, NUMBERS, *[NUMBER] * 6], {}),
    ]
    for kernel, kinds, constants in cases:
        assert b"the_kernel" in kernel.compile(target, "the_kernel", kinds, constants)


@pytest.mark.slow
@pytest.mark.parametrize("ggml_type", QUANTIZED_TYPES, ids=lambda ggml_type: ggml_type.name)
def test_arm_multiplies_every_type_with_its_dot_product(ggml_type):
    kernel, kinds, constants = product(ggml_type)
    target = Target("aarch64-unknown-linux-gnu", "generic", frozenset({"dotprod"}))
    code = kernel.compile(target, "the_kernel", kinds, constants)
    instructions = np.frombuffer(code, "<u4", len(code) // 4)
    by_vector, by_element = instructions & 0xFFE0FC00 == 0x4E809400, instructions & 0xFFC0F400 == 0x4F80E000
    assert np.sum(by_vector | by_element) >= 64  # SDOT; four tokens by two tiles need more than that
