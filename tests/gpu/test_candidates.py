"""The candidates in the table of choices: a sample on the emulator, and all of them on a real card."""

import re
from contextlib import closing

import pytest

from quantkit.kernels.gpu import nvrtc
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.tuning.cases import Case
from quantkit.kernels.tuning.search import Search
from quantkit.reference.types import type_named
from tests.gpu import ON_HARDWARE
from tests.gpu.compiled import check_compiled
from tests.gpu.tuning_cards import GPU, distinct_candidates, is_right

Q4_0 = type_named("Q4_0")


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        (Case(Shape(Q4_0, 40, 1056), 16), "gemv|tokens=32"),
        (Case(Shape(Q4_0, 40, 1056), 64), "wgmma.*tokens=64"),
        (Case(Shape(Q4_0, 40, 96, 3), 8, 2, 2), "gemv|tokens=32"),
    ],
    ids=["few", "wgmma", "experts"],
)
def test_a_sample_of_candidates_compiles_and_is_right(use_gpu, case, pattern):
    """`python -m bench.gpu_tuning --candidates` takes them all."""
    gpu, kernels = use_gpu("cuda", 90, emulated=True), set()
    for outline, choices in distinct_candidates(case).items():
        if re.search(pattern, str(outline)):
            assert is_right(case, choices), str(outline)
            kernels |= outline.kernels
    assert kernels
    if nvrtc.installed() and case.shape.experts == 1:
        check_compiled(min(kernels, key=str), gpu.architecture)


@pytest.mark.skipif(not ON_HARDWARE, reason="there is no GPU")
@pytest.mark.parametrize(("experts", "tokens"), [(1, 1), (1, 16), (1, 512), (32, 64)])
def test_a_real_card_gets_every_candidate_right(use_gpu, experts, tokens):
    use_gpu("cuda")
    case = Case(Shape(type_named("Q4_K"), 2048, 4096, experts), tokens, min(experts, 4))
    with closing(Search(GPU, GPU.open_gpu(), 1 << 28)) as search:
        result = search.run(case)
    assert result.default_seconds
    assert (result.is_complete, result.failures) == (True, ())
