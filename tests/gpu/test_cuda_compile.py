"""A sample of the CUDA kernels through the real NVRTC. The correctness matrix compiles all of them."""

import re
from dataclasses import replace
from itertools import cycle, product

import pytest

from quantkit.kernels.cuda import attention_kernels, gemm
from quantkit.kernels.cuda.attention_kernels import Heads
from quantkit.kernels.cuda.catalog import CAPABILITIES, OPERATIONS, all_kernels, kernels_for, model_kernels
from quantkit.kernels.cuda.source import SOURCES
from quantkit.kernels.gpu import nvrtc
from quantkit.kernels.gpu.matrix import GPU_TYPES, span_values
from quantkit.reference.types import TYPES_BY_NAME
from tests.gpu.cells import code_path
from tests.gpu.compiled import check_compiled, faults_in
from tests.sampling import sampled

Q8_0 = TYPES_BY_NAME["Q8_0"]
# One for each kind of instruction that the GEMM multiplies with.
PRODUCTS = {"Q4_K": (61, 70, 75, 80), "Q6_K": (86,), "F16": (61, 70, 75, 89), "BF16": (75, 120), "F32": (90,)}


def sample():
    # Nine capabilities and five operations have no common factor, so no pair of them repeats.
    for turn, (ggml_type, operation, architecture) in enumerate(
        zip(GPU_TYPES, cycle(OPERATIONS), cycle(CAPABILITIES))
    ):
        kernels = kernels_for(ggml_type, operation, architecture)
        yield operation, kernels[turn // len(OPERATIONS) % len(kernels)], architecture
    for name, architectures in PRODUCTS.items():
        for architecture in architectures:
            yield "gemm", gemm.mma_kernel(TYPES_BY_NAME[name], 16, architecture), architecture
    for name, batch in zip(("Q6_K", "IQ2_S", "Q4_K"), gemm.WGMMA_BATCHES, strict=True):
        yield "gemm", gemm.wgmma_kernel(TYPES_BY_NAME[name], batch), 90
    yield "experts", gemm.wgmma_kernel(TYPES_BY_NAME["Q4_K"], 128, grouped=True), 90
    heads = Heads(4, 8, 128, 128, 64)
    yield "model", attention_kernels.wgmma_kernel(heads, 2), 90
    yield "model", attention_kernels.volta_token_kernel(heads, 70, 96 << 10), 70
    for turn, architecture in enumerate(CAPABILITIES):
        for kernel in model_kernels(architecture)[turn :: len(CAPABILITIES)]:
            yield "model", kernel, architecture


SAMPLE = list(sample())


@pytest.fixture
def compiler():
    if not any(set(CAPABILITIES) <= set(found.architectures) for found in nvrtc.installed()):
        pytest.skip(f"needs NVRTC 12.9: {nvrtc.INSTALL}")
    return nvrtc.cubin_compiler(61).nvrtc


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("kernel", "architecture"),
    [
        sampled(*case, keep=turn % 4 == 0)
        for turn, case in enumerate(dict.fromkeys(case[1:] for case in SAMPLE))
    ],
    ids=str,
)
def test_kernel_compiles_well(kernel, architecture):
    check_compiled(kernel, architecture)


def test_a_quantized_span_gives_each_lane_whole_words():
    assert {span_values(ggml_type) for ggml_type in GPU_TYPES if ggml_type.is_quantized} == {128, 256}


def test_the_sample_covers_every_type_operation_capability_and_source():
    operations, kernels, architectures = map(set, zip(*SAMPLE, strict=True))
    assert operations >= set(OPERATIONS)
    assert architectures == set(CAPABILITIES)
    assert {kernel.ggml_type for kernel in kernels} >= set(GPU_TYPES)
    files = {path.stem for path in SOURCES.glob("*.cu")}
    assert {kernel.name for kernel in kernels} == {kernel.name for kernel in all_kernels(90)} == files


def test_the_check_sees_a_real_spill(compiler, monkeypatch):
    monkeypatch.setattr(
        compiler, "options", (*compiler.options, "--ptxas-options=--override-directive-values")
    )
    monkeypatch.setattr(compiler, "options", (*compiler.options, "--maxrregcount=24"))
    with pytest.raises(AssertionError, match=r"[1-9]\d* of spill stores"):
        check_compiled(gemm.mma_kernel(Q8_0, 16, 61), 61)


@pytest.mark.parametrize(
    ("architecture", "old", "new", "fault"),
    [
        (61, b"dp4a.", b"mad.", "lacks .*dp4a"),
        (61, b".v4.", b".v1.", "lacks .*global"),
        (70, b"m8n8k4", b"m8n8k5", "lacks .*m8n8k4"),
        (75, b"ret;", b"cvt.rn.bf16.f32 %rs1, %f1;", "has a bf16 instruction"),
        (80, b"cp.async", b"// cp.async", "lacks .*async"),
    ],
)
def test_the_check_sees_a_wrong_instruction(compiler, architecture, old, new, fault):
    kernel = gemm.mma_kernel(Q8_0, 16, architecture)
    compiled = compiler.compile(kernel, architecture)
    (found,) = faults_in(replace(compiled, ptx=compiled.ptx.replace(old, new)), kernel, architecture)
    assert re.match(fault, found)


def test_cards_after_sm_80_get_the_source_of_sm_80_or_sm_90():
    """The matrix emulates those two in their place. Only the inline PTX, which it replaces, may differ."""
    text = "".join(path.read_text("utf-8") for path in SOURCES.iterdir() if not path.name.startswith("ptx"))
    tests = re.findall(r"__CUDA_ARCH\w*(?: *([<>=!]=?) *(\d+)\b)?", text)
    assert tests
    for operator, number in tests:
        assert number, "write each use as: __CUDA_ARCH__ <operator> <number>"
        assert int(number) < 800 or (int(number) == 800 and operator in ("<", ">="))
    for ggml_type, operation, architecture in product(GPU_TYPES, OPERATIONS, CAPABILITIES):
        stand_in = code_path("cuda", architecture)
        assert kernels_for(ggml_type, operation, architecture) == kernels_for(ggml_type, operation, stand_in)
