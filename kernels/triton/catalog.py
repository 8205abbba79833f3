"""Every kernel that `products.py` can launch. They are few, because each is compiled for every capability."""

from dataclasses import replace

from quantkit.kernels.gpu.matrix import FEW_TOKENS
from quantkit.kernels.triton.kernel import TritonKernel
from quantkit.kernels.triton.layout import PART_VALUES
from quantkit.reference.types import GGMLType

OPERATIONS = ("dequantize", "gather", "gemv", "gemm", "experts")
GEMV_TOKENS = (1, FEW_TOKENS)
SMALL_BATCH, LARGE_BATCH = 32, 128
KIND_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}

TOTAL = TritonKernel.of("total", 128)


def operand_kind(ggml_type: GGMLType) -> str:
    """What tensor cores multiply. Only bfloat16 has the range of every quantized type's values."""
    return {"F32": "fp32", "F16": "fp16"}.get(ggml_type.name, "bf16")


def gemm_batches(ggml_type: GGMLType) -> tuple[int, ...]:
    """The large tile's operands would not fit in registers as pairs of TF32."""
    return (SMALL_BATCH,) if operand_kind(ggml_type) == "fp32" else (SMALL_BATCH, LARGE_BATCH)


def dequantize(ggml_type: GGMLType) -> TritonKernel:
    return TritonKernel.of("dequantize", 256, ggml_type, whole=min(ggml_type.block_size, PART_VALUES))


def gather(ggml_type: GGMLType) -> TritonKernel:
    return TritonKernel.of("gather", 64, ggml_type)


def stage(kind: str) -> TritonKernel:
    return TritonKernel.of("stage", 256, kind=kind)


def gemv(ggml_type: GGMLType, tokens: int) -> TritonKernel:
    return TritonKernel("gemv", 256, ggml_type, (("tokens", tokens),), registers=64 if tokens == 1 else 128)


def gemm(ggml_type: GGMLType, tokens: int) -> TritonKernel:
    threads = 128 if tokens == SMALL_BATCH else 256
    kernel = TritonKernel.of("gemm", threads, ggml_type, tokens=tokens, kind=operand_kind(ggml_type))
    # IQ3 has the most lookups in flight, and lands just over the count that the assembler would pick.
    is_tight = tokens == SMALL_BATCH and ggml_type.name.startswith("IQ3")
    return replace(kernel, registers=128) if is_tight else kernel


def kernels_for(ggml_type: GGMLType, operation: str) -> list[TritonKernel]:
    """`kernel.compile(capability)` compiles one with no GPU. Experts also use CUDA's `group_pairs`."""
    gemvs = [gemv(ggml_type, tokens) for tokens in GEMV_TOKENS]
    gemms = [*(gemm(ggml_type, tokens) for tokens in gemm_batches(ggml_type)), stage(operand_kind(ggml_type))]
    kernels = {
        "dequantize": [dequantize(ggml_type)],
        "gather": [gather(ggml_type)],
        "gemv": [*gemvs, stage("fp32"), TOTAL],
        "gemm": [*gemms, TOTAL],
        "experts": [gemvs[0], *gemms, stage("fp32"), TOTAL],
    }
    return list(dict.fromkeys(kernels[operation]))
