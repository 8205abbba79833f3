"""The ways of computing that a card can do without, should it get one wrong."""

from enum import Enum


class FastPath(Enum):
    """The one that is most missed comes first. GEMV and GEMM stand in for each other, so one must stay."""

    GEMV = "the GEMV kernels"
    GEMM = "the GEMM kernels"
    PROMPT_ATTENTION = "tensor cores for a prompt's attention"
    TOKEN_ATTENTION = "fused attention for decoding"
    GRAPHS = "CUDA graphs"
    SAMPLING = "sampling on the card"
    WGMMA = "wgmma"
    PDL = "programmatic dependent launch"


def takes_gemv(avoided: frozenset[FastPath], is_few: bool) -> bool:
    return FastPath.GEMM in avoided or (is_few and FastPath.GEMV not in avoided)


def paths_text(paths: frozenset[FastPath]) -> str:
    return " and ".join(path.value for path in FastPath if path in paths)
