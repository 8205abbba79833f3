"""A CUDA kernel: one file of `src/`, specialised by constants that are written in front of it."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.gpu.launch import Binary
from quantkit.reference.codebooks import FP4_LEVELS, IQ4_LEVELS, grid
from quantkit.reference.types import GGMLType

if TYPE_CHECKING:
    from quantkit.kernels.gpu.gpu import Gpu

SOURCES = Path(__file__).parent / "src"

_GRID_TYPES = ("IQ1", "IQ2", "IQ3")


@dataclass(frozen=True)
class CudaKernel:
    name: str
    """Of the file, less `.cu`, and of the `extern "C"` function in it."""
    threads: int
    ggml_type: GGMLType | None = None
    constants: tuple[tuple[str, int], ...] = ()
    """Each launch gets as many bytes of shared memory as the one named `dynamic_shared` says."""

    @classmethod
    def of(cls, name: str, threads: int, ggml_type: GGMLType | None = None, **constants: int) -> "CudaKernel":
        return cls(name, threads, ggml_type, tuple(constants.items()))

    def __str__(self) -> str:
        parts = [self.ggml_type.name] if self.ggml_type else []
        return f"{self.name}({', '.join(parts + [f'{name}={value}' for name, value in self.constants])})"

    @property
    def folder(self) -> Path:
        return SOURCES

    def text(self) -> str:
        lines = [
            f"#define {name.upper()} {int(value)}"
            for name, value in (("threads", self.threads), *self.constants)
        ]
        lines += _type_lines(self.ggml_type) if self.ggml_type else []
        return "\n".join([*lines, f'#include "{self.name}.cu"', ""])

    def build(self, gpu: "Gpu") -> Binary:
        shared_bytes = dict(self.constants).get("dynamic_shared", 0)
        image = gpu.compiler.image(self)
        return Binary(image, self.name, self.threads, shared_bytes, uses_pdl=gpu.architecture >= 90)


@cache
def _type_lines(ggml_type: GGMLType) -> list[str]:
    """Layouts and codebooks come from the one table of types, so the CUDA sources state none."""
    lines = [
        f"#define TYPE_{ggml_type.name} 1",
        f"#define BLOCK_VALUES {ggml_type.block_size}",
        f"#define BLOCK_BYTES {ggml_type.block_bytes}",
    ]
    lines += [
        f"#define AT_{name.upper()} {field[1]}" for name, field in (ggml_type.layout.fields or {}).items()
    ]
    for name, levels in (("IQ4_LEVELS", IQ4_LEVELS), ("FP4_LEVELS", FP4_LEVELS)):
        lines.append(f"#define {name} {', '.join(f'{word}u' for word in levels.view(np.uint32))}")
    if ggml_type.name.startswith(_GRID_TYPES):
        lines += _grid_lines(grid(ggml_type.name))
    return lines


def _grid_lines(points: NDArray[np.int8]) -> list[str]:
    """One word to a point, as `src/unpack_lattices.cuh` describes."""
    lines = []
    if points.shape[1] == 8:
        levels = np.unique(points)
        selectors = np.searchsorted(levels, points)
        points = (selectors[:, ::2] + 16 * selectors[:, 1::2]).astype(np.int8)
        lines.append(f"#define GRID_LEVELS {', '.join(map(str, levels))}")
    return [*lines, f"#define GRID {', '.join(f'{word}u' for word in points.view(np.uint32).ravel())}"]
