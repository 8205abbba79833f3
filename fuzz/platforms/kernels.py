"""python -m fuzz.platforms.kernels CPU HOST_PYTHON TYPE...: the kernel checks, from inside a guest.

LLVM is slow under qemu, so the host's Python cross-compiles these kernels, with the same code and target.
"""

import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from quantkit.kernels.checks import CHECKS
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler.jit import Kernel
from quantkit.kernels.cpu.compiler.target import current_target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.operations import multiply
from quantkit.kernels.harness import cpu_backend
from quantkit.reference.samples import random_blocks
from quantkit.reference.types import GGMLType, type_named

_PATHS = {"sdot": "NEON dot product", "i8mm": "NEON i8mm", "portable": "portable"}


def _check_bits(ggml_type: GGMLType) -> None:
    """They depend on neither the batch, nor the threads, nor the layout, recoded or not."""
    rng = np.random.default_rng(0)
    mapped = Matrix.of(random_blocks(ggml_type, 35, 2304, rng, deviation=3), ggml_type)
    tiled = mapped.repacked(threads=1, recode=ggml_type.name in RECODED_TYPES)
    x = rng.standard_normal((19, 2304), dtype=np.float32)
    want = multiply(x, mapped, threads=1)
    for tokens, threads in [(1, 1), (2, 2), (3, 1), (4, 2), (7, 1), (16, 2)]:
        np.testing.assert_array_equal(multiply(x[-tokens:], tiled, threads), want[-tokens:])


def _compile_for_guest() -> None:
    while True:
        try:
            module, name, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(getattr(import_module(module), name).compile(*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()


def main(cpu: str, host_python: str, *names: str) -> None:
    assert str(current_target()).endswith(_PATHS[cpu]), f"{cpu} is taken for {current_target()}."
    command, pipe = [host_python, "-E", "-m", "fuzz.platforms.kernels"], subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe) as host:

        def compile_on_host(kernel: Kernel, *arguments: object) -> Any:
            assert host.stdin
            assert host.stdout
            pickle.dump((kernel._body.__module__, kernel.name, arguments), host.stdin)
            host.stdin.flush()
            return pickle.load(host.stdout)

        with patch.object(Kernel, "compile", compile_on_host):
            for ggml_type in map(type_named, names):
                print(ggml_type.name, flush=True)
                for operation in ("dequantize", "gather", "gemv", "gemm"):
                    for check in CHECKS[operation]:
                        check(cpu_backend(tiled=True), ggml_type)
                _check_bits(ggml_type)


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        _compile_for_guest()
