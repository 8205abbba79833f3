"""Compiles one Triton kernel with the real compiler, and checks what came out. Needs no GPU."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

from quantkit.errors import DeviceError
from quantkit.kernels.triton.compiler import parameters_of
from quantkit.kernels.triton.kernel import HIDDEN_PARAMETERS, Compiled, TritonKernel

CAPABILITIES = (80, 86, 89, 90, 100, 120)

# The most that a block may have, from the CUDA programming guide's table of compute capabilities.
_SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_WIDE_LOAD = r"\bld\.global\.v4\.b32"
_WIDE_STORE = r"\bst\.global\.v4\.b32"


def check_compiled(kernel: TritonKernel, capability: int) -> None:
    """Raises AssertionError."""
    try:
        compiled = kernel.compile(capability)
    except DeviceError as error:
        raise AssertionError(str(error)) from error
    faults = faults_in(compiled, kernel, capability)
    assert not faults, f"{kernel} for sm_{capability}: {'; '.join(faults)}"


def faults_in(compiled: Compiled, kernel: TritonKernel, capability: int) -> list[str]:
    ptx = re.sub(r"//.*", "", compiled.ptx)
    faults = [f"lacks {pattern}" for pattern in _expected(kernel, capability) if not re.search(pattern, ptx)]
    widths = [32 if kind == "i32" else 64 for kind, _ in parameters_of(kernel).values()]
    found = [int(bits) for bits in re.findall(rf"\.param \.[bsu](\d+) [^,()]*{compiled.entry}_param_", ptx)]
    if found != widths + [64] * HIDDEN_PARAMETERS:
        faults.append(f"takes parameters of {found} bits")
    if compiled.shared_bytes > _SHARED_KIB[capability] << 10:
        faults.append(f"needs {compiled.shared_bytes} bytes of shared memory")
    if stack := _stack_bytes(compiled.cubin):
        faults.append(f"has {stack} bytes of stack")
    if re.search(r"\.ftz\b", ptx):
        faults.append("flushes subnormal numbers to zero")
    if kernel.name == "gemv" and re.search(r"\bldmatrix|\bbar\.sync|\bshfl\b", _loop(ptx)):
        faults.append("moves weights between threads")
    return faults


def _stack_bytes(cubin: bytes) -> int:
    """Spilled registers go there too."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(cubin)
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    (stack,) = re.findall(r"STACK:(\d+)", report)
    return int(stack)


def _loop(ptx: str) -> str:
    """From a label to the last branch back to it."""
    loops = [match[0] for match in re.finditer(r"^(\$L__BB\w+):.*\bbra\s+\1;", ptx, re.DOTALL | re.MULTILINE)]
    assert loops
    return "".join(loops)


def _expected(kernel: TritonKernel, capability: int) -> list[str]:
    """Stated apart from the host code's choice of operands, so that a wrong choice there fails."""
    patterns = [
        rf"\.entry {kernel.name}\(",
        rf"\.target sm_{capability}a?\b",
        rf"\.reqntid {kernel.threads}\b",
    ]
    if kernel.ggml_type is None:
        return patterns
    if kernel.name == "dequantize" and kernel.ggml_type.is_quantized:
        patterns.append(_WIDE_STORE)
    if kernel.name == "gemv":
        patterns += [_WIDE_LOAD, r"\b(fma\.rn|mul)\.f32"]
    if kernel.name == "gemm":
        kind = {"F32": "tf32", "F16": "f16"}.get(kernel.ggml_type.name, "bf16")
        product = {
            90: rf"\bwgmma\.mma_async\.sync\.aligned\.m64n\w+\.f32\.{kind}\.{kind}",
            100: rf"\btcgen05\.mma\.cta_group::1\.kind::{kind.removeprefix('b')}",
        }.get(capability, rf"\bmma\.sync\.aligned\.m16n8k\d+\.row\.col\.f32\.{kind}\.{kind}\.f32")
        patterns += [product, r"\bcp\.async\.cg\.shared\.global", _WIDE_STORE]
    return patterns
