"""Every CUDA kernel, for compiling them all without a GPU."""

from quantkit.kernels.cuda import gemm, gemv, products, routing, rowwise, splits, upload
from quantkit.kernels.cuda.attention import attention_kernels
from quantkit.kernels.cuda.hadamard import hadamard_kernel
from quantkit.kernels.cuda.recurrent import recurrent_kernels
from quantkit.kernels.cuda.shortlist import SHORTLIST
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.cuda.sparse import sparse_kernels
from quantkit.kernels.gpu.matrix import GPU_TYPES
from quantkit.reference.router import Router
from quantkit.reference.types import GGMLType

CAPABILITIES = (61, 70, 75, 80, 86, 89, 90, 100, 120)
OPERATIONS = ("dequantize", "gather", "gemv", "gemm", "experts")


def kernels_for(ggml_type: GGMLType, operation: str, architecture: int) -> list[CudaKernel]:
    gemvs = [gemv.kernel_for(ggml_type, tokens) for tokens in gemv.TOKENS]
    gemms = [gemm.mma_kernel(ggml_type, b, architecture) for b in gemm.mma_batches(ggml_type, architecture)]
    has_wgmma = gemm.has_wgmma(ggml_type, architecture)
    dense = [gemm.wgmma_kernel(ggml_type, batch) for batch in gemm.WGMMA_BATCHES if has_wgmma]
    grouped = [gemm.wgmma_kernel(ggml_type, b, grouped=True) for b in gemm.GROUPED_WGMMA_BATCHES if has_wgmma]
    return {
        "dequantize": [products.dequantize_kernel(ggml_type)],
        "gather": [products.gather_kernel(ggml_type)],
        "gemv": gemvs,
        "gemm": [*gemms, *dense],
        "experts": [gemvs[0], *gemms, *grouped],
    }[operation]


def model_kernels(architecture: int) -> list[CudaKernel]:
    """Those that depend on a model's sizes are listed at common ones."""
    kernels = [upload.REPACK, splits.REDUCE, *rowwise.KERNELS, routing.grouping_kernel(256)]
    kernels += [hadamard_kernel(1024, (3, 16)), routing.ASSIGN_PAIRS, routing.ADD_PAIRS, SHORTLIST]
    kernels += [routing.route_kernel(Router(256, 8, groups=groups)) for groups in (1, 8)]
    return [*kernels, *attention_kernels(architecture), *recurrent_kernels(), *sparse_kernels()]


def all_kernels(architecture: int) -> list[CudaKernel]:
    typed = (
        k for t in GPU_TYPES for operation in OPERATIONS for k in kernels_for(t, operation, architecture)
    )
    return list(dict.fromkeys([*model_kernels(architecture), *typed]))
