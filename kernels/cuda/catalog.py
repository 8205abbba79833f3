"""Every CUDA kernel, for compiling them all without a GPU."""

from quantkit.kernels.cuda import products, routing, rowwise, upload
from quantkit.kernels.cuda.attention import attention_kernels
from quantkit.kernels.cuda.matrix import GPU_TYPES
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.reference.types import GGMLType

CAPABILITIES = (61, 70, 75, 80, 86, 89, 90, 100, 120)
OPERATIONS = ("dequantize", "gather", "gemv", "gemm", "experts")


def kernels_for(ggml_type: GGMLType, operation: str, architecture: int) -> list[CudaKernel]:
    gemvs = [products.gemv_kernel(ggml_type, tokens) for tokens in products.GEMV_TOKENS]
    batches = products.gemm_batches(ggml_type, architecture)
    gemms = [products.gemm_kernel(ggml_type, batch, architecture) for batch in batches]
    return {
        "dequantize": [products.dequantize_kernel(ggml_type)],
        "gather": [products.gather_kernel(ggml_type)],
        "gemv": gemvs,
        "gemm": gemms,
        "experts": [gemvs[0], *gemms],
    }[operation]


def model_kernels(architecture: int = 80) -> list[CudaKernel]:
    """Those that depend on a model's sizes are listed at common ones."""
    kernels = [upload.REPACK, products.REDUCE, *rowwise.KERNELS, routing.grouping_kernel(256)]
    kernels += [routing.route_kernel(routing.Router(256, 8, groups=groups)) for groups in (1, 8)]
    return [*kernels, *attention_kernels(architecture)]


def all_kernels(architecture: int) -> list[CudaKernel]:
    typed = (
        k for t in GPU_TYPES for operation in OPERATIONS for k in kernels_for(t, operation, architecture)
    )
    return list(dict.fromkeys([*model_kernels(architecture), *typed]))
