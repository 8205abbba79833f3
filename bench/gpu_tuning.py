"""The tuner on the emulated GPU, with planted timings and faults. It says nothing of any card's speed.

python -m bench.gpu_tuning
python -m bench.gpu_tuning --candidates --type Q4_K --type F16 --capability 70 --capability 90
"""

import sys
from contextlib import closing
from itertools import product
from typing import Any

import click

from quantkit.kernels.gpu.launch import Kernel
from quantkit.kernels.gpu.matrix import Shape
from quantkit.kernels.tuning.cases import Case, choosing
from quantkit.kernels.tuning.search import Search
from quantkit.reference.types import GGMLType, type_named
from tests.gpu import ON_HARDWARE, compiled
from tests.gpu.cards import card
from tests.gpu.tuning_cards import GPU, Planted, distinct_candidates, is_right, least_seconds, planted_card

_PLANTED = Planted({r"gemv.* 4 blocks": "idle", r"gemm.*=32.* 2 blocks": "trap", "wgmma.*tokens=256": "hang"})


def search_planted(ggml_type: GGMLType, capability: int) -> bool:
    """Each planted fault seems ten times as fast as any right candidate."""
    dense, passed = Shape(ggml_type, 40, 1024), True
    cases = [*(Case(dense, tokens) for tokens in (1, 16, 64)), Case(Shape(ggml_type, 40, 256, 3), 8, 2, 2)]
    with (
        planted_card(_PLANTED, capability, apart=True),
        closing(Search(GPU, GPU.open_gpu(), 1 << 30)) as search,
    ):
        for case in cases:
            result, backend = search.run(case), GPU.open_gpu()
            choices, seconds = result.best() or (backend.gpu.choices, result.default_seconds or 0)
            picked, least = case.outline(choosing(backend, choices)), least_seconds(_PLANTED, case)
            passed &= not _PLANTED.effect(str(picked)) and abs(seconds / least - 1) < 0.02
            print(f"{case}: {result.tried} tried. Picked {picked}")
            print(f"  Its planted time is {seconds / least:.2f} of the fastest right candidate's.")
            print("".join(f"  Left out: {failure}\n" for failure in result.failures), end="")
    return passed


def check_candidates(ggml_type: GGMLType, capability: int, backend: str) -> bool:
    """Every distinct one is run, and each of its kernels compiled by the real compiler."""
    dense, experts = Shape(ggml_type, 40, 2048), Shape(ggml_type, 40, 1024, 3)
    cases = [Case(dense, 1), Case(dense, 16), Case(dense, 64), Case(experts, 8, 2, 2)]
    failures, kernels, count = [], set[Kernel](), 0
    with card(backend, capability, real=ON_HARDWARE, processors=8):
        for case in cases:
            for outline, choices in distinct_candidates(case, triton=backend == "triton").items():
                count, kernels = count + 1, kernels | outline.kernels
                if not is_right(case, choices):
                    failures.append(f"{case}: {outline} gave wrong values")
    for kernel in kernels:
        try:
            _check_compiled(kernel, capability, backend)
        except AssertionError as error:
            failures.append(str(error))
    where = f"{ggml_type.name}, {backend}, sm_{capability}"
    print(
        f"{where}: {count} candidates, {len(kernels)} kernels, {len(failures)} failures",
        *failures,
        sep="\n  ",
    )
    return not failures


def _check_compiled(kernel: Any, capability: int, backend: str) -> None:
    if backend == "triton":
        from tests.gpu import triton_compiled

        triton_compiled.check_compiled(kernel, capability)
    else:
        compiled.check_compiled(kernel, capability)


@click.command(help=__doc__)
@click.option("--candidates", is_flag=True, help="Run and compile every candidate instead.")
@click.option("--type", "names", multiple=True, default=["Q4_0"], show_default=True)
@click.option("--capability", "capabilities", type=int, multiple=True, default=[90], show_default=True)
@click.option("--backend", type=click.Choice(["cuda", "triton"]), default="cuda", help="With --candidates.")
def main(candidates: bool, names: tuple[str, ...], capabilities: tuple[int, ...], backend: str) -> None:
    runs = product(map(type_named, names), capabilities)
    passed = [check_candidates(*run, backend) if candidates else search_planted(*run) for run in runs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
