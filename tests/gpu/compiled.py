"""Compiles one CUDA kernel with the real NVRTC, and checks what came out. Needs no GPU."""

import re

from quantkit.errors import DeviceError
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu import nvrtc

RECURRENT = ("causal_conv", "delta_rule", "mamba2")
HOT = ("gemv", "gemm", "wgmma", "attend", "attend_token", "attend_prompt", "attend_wgmma", *RECURRENT)

_DP4A = r"\bdp4a\.s32\.s32"
_WIDE_LOAD = r"\bld\.global(\.nc)?(\.L1::no_allocate)?\.(v4\.[bfsu]32|v2\.[bfsu]64)"


def check_compiled(kernel: CudaKernel, architecture: int) -> None:
    """Raises AssertionError. Skip it where `nvrtc.installed()` is empty."""
    where = f"{kernel} for sm_{architecture}"
    able = [found for found in nvrtc.installed() if architecture in found.architectures]
    assert able, f"no installed NVRTC compiles {where}"
    try:
        compiled = min(able, key=lambda found: found.version).compile(kernel, architecture)
    except DeviceError as error:
        raise AssertionError(str(error)) from error
    faults = faults_in(compiled, kernel, architecture)
    assert not faults, f"{where}: {'; '.join(faults)}"


def faults_in(compiled: nvrtc.Compiled, kernel: CudaKernel, architecture: int) -> list[str]:
    ptx = re.sub(r"//.*", "", compiled.ptx.decode())
    faults = [
        f"lacks {pattern}" for pattern in _expected(kernel, architecture) if not re.search(pattern, ptx)
    ]
    if not compiled.cubin.startswith(b"\x7fELF"):
        faults.append("has no cubin")
    if architecture < 80 and re.search(r"\.bf16", ptx):
        faults.append("has a bf16 instruction")
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", compiled.log)
    if "Potential Performance Loss" in compiled.log:
        faults.append("has its wgmma serialized")
    if "is injected" in compiled.log:
        faults.append("lacks a fence or wait of wgmma, which the assembler had to add")
    if not frames:
        faults.append("has no report from the assembler")
    if kernel.name in HOT:
        faults += [
            f"has {stack} bytes of stack, {stores} of spill stores and {loads} of spill loads"
            for stack, stores, loads in frames
            if int(stack) or int(stores) or int(loads)
        ]
    return faults


def _expected(kernel: CudaKernel, architecture: int) -> list[str]:
    """Stated apart from the host code's choice of formats, so that a wrong choice there fails."""
    patterns = [rf"\.entry {kernel.name}\(", rf"\.target sm_{architecture}a?\b"]
    if architecture >= 90:
        patterns.append(r"\bgriddepcontrol\.wait\b")
    if kernel.name in ("attend_token", "attend_prompt"):
        patterns.append(_product("f16", architecture))
    if kernel.name == "attend_prompt" and architecture < 75:
        patterns.append(r"\bmma\.sync\.aligned\.m8n8k4\.row\.row\.f32\.f16\.")
    if kernel.name == "attend_wgmma":  # with A in shared memory, and in registers
        patterns += [rf"\bwgmma\.mma_async\.\S*\.f32\.f16\.f16 {{[^}}]*}}, {a}" for a in ("%", "{")]
    if kernel.name.endswith("wgmma"):
        patterns.append(r"\bfence\.proxy\.async")
    if kernel.name in HOT and kernel.name not in ("attend", "attend_prompt", "attend_wgmma", "causal_conv"):
        patterns.append(_WIDE_LOAD)
    if kernel.ggml_type is None:
        return patterns
    kind = "s8" if kernel.ggml_type.is_quantized else kernel.ggml_type.name.lower().replace("f8_e4m3", "f16")
    if kernel.name == "gemv":
        patterns.append(_DP4A if kind == "s8" else r"\bfma\.rn\.f32")
    if kernel.name == "wgmma":
        copy = "cg" if dict(kernel.constants)["grouped"] else "bulk"
        patterns += [r"\bwgmma\.mma_async\..*\.f32\.bf16\.bf16\b", rf"\bcp\.async\.{copy}\.shared"]
    if kernel.name == "gemm":
        patterns.append(_product(kind, architecture))
        if architecture >= 80:
            patterns.append(r"\bcp\.async\.cg\.shared\.global .*, 16;")
    return patterns


def _product(kind: str, architecture: int) -> str:
    def mma(shape: str, operands: str) -> str:
        return (
            rf"\bmma\.sync\.aligned\.{shape}\.row\.col\.{'s32' if operands == 's8' else 'f32'}\.{operands}\."
        )

    if architecture >= 80:
        return mma("m16n8k8", "tf32") if kind == "f32" else mma("m16n8k(16|32)", kind)
    if architecture >= 75 and kind in ("s8", "f16"):
        return mma("m8n8k16" if kind == "s8" else "m16n8k8", kind)
    if architecture >= 70 and kind in ("s8", "f16"):
        return mma("m8n8k4", "f16")
    return _DP4A if kind == "s8" else r"\bfma\.rn\.f32"
