"""Runs Triton's compiler, which needs no GPU, no torch and no C compiler."""

import tempfile
from typing import Any

import triton
import triton.language as tl
from quantkit.errors import DeviceError
from quantkit.forking import ForkSafeLock
from quantkit.kernels.triton import CAPABILITIES, INSTALL, templates, unpack
from quantkit.kernels.triton.kernel import Compiled, TritonKernel
from quantkit.kernels.triton.layout import BlockLayout
from triton.backends.compiler import GPUTarget

_KNOBS_LOCK = ForkSafeLock()


def template_of(kernel: TritonKernel) -> Any:
    return getattr(templates, kernel.name)


def parameters_of(kernel: TritonKernel) -> dict[str, tuple[str, int]]:
    """The type of each run-time parameter, in order, and what its value is promised to be a multiple of."""
    names = [parameter.name for parameter in template_of(kernel).params if not parameter.is_constexpr]
    known = templates.PARAMETERS
    return {name: known.get(f"{kernel.name}.{name}") or known.get(name, ("i32", 1)) for name in names}


def constants_of(kernel: TritonKernel) -> dict[str, object]:
    constants: dict[str, object] = {name.upper(): value for name, value in kernel.constants}
    constants["THREADS"] = kernel.threads
    if "KIND" in constants:
        constants["KIND"] = tl.dtype(constants["KIND"])
    if kernel.ggml_type:
        constants.update(
            T=BlockLayout(kernel.ggml_type), UNPACK=getattr(unpack, kernel.ggml_type.name.lower())
        )
    return constants


def compile_kernel(kernel: TritonKernel, capability: int) -> Compiled:
    if capability not in CAPABILITIES:
        raise DeviceError(
            f"Triton does not compile for capability {capability / 10:.1f}. Use --backend cuda."
        )
    parameters, constants = parameters_of(kernel), constants_of(kernel)
    signature = {name: kind for name, (kind, _) in parameters.items()} | dict.fromkeys(constants, "constexpr")
    promises = {
        (index,): [["tt.divisibility", multiple]]
        for index, (_, multiple) in enumerate(parameters.values())
        if multiple > 1
    }
    source = triton.compiler.ASTSource(template_of(kernel), signature, constants, promises)
    options = {
        "num_warps": kernel.threads // 32,
        "maxnreg": kernel.registers,
        "num_stages": kernel.stages,
        "enable_fp_fusion": True,
        "sanitize_overflow": False,
    }
    try:
        # Triton always writes to a cache of its own. Ours is the one that is kept.
        with _KNOBS_LOCK, tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            result = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    except (triton.TritonError, RuntimeError, OSError) as error:
        raise DeviceError(
            f"Triton could not compile {kernel} for sm_{capability}: {_cause(error)}. "
            f"Use --backend cuda, or try: {INSTALL}"
        ) from error
    facts = result.metadata
    assert 32 * facts.num_warps == kernel.threads
    assert not facts.global_scratch_size
    assert not facts.profile_scratch_size
    return Compiled(facts.name, result.asm["cubin"], result.asm["ptx"], facts.shared)


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes, in a listing of that function."""
    while error.__cause__:
        error = error.__cause__
    return (str(error).strip() or repr(error)).splitlines()[-1].rstrip(".")
