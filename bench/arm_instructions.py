"""Counts the instructions that a matmul executes on Arm, ours and ggml's, under qemu. It measures no speed.

    python -m bench.arm_instructions LLAMA_CPP_SOURCE

Both multiply the same shape, from weights in their own reordered layout and activations that are already
quantized. A spill is a load or store of a vector register on the stack.
"""

import hashlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np

from fuzz.platforms.packages import BUILD, call, from_debian
from quantkit.kernels.common.recoded_types import RECODED_TYPES
from quantkit.kernels.cpu.compiler.jit import Kernel
from quantkit.kernels.cpu.compiler.memory import float_rows, quantized_rows, tiled_bytes
from quantkit.kernels.cpu.compiler.target import Target
from quantkit.kernels.cpu.matrix import Matrix
from quantkit.kernels.cpu.shapes import Batches
from quantkit.reference.types import GGMLType, type_named

ROWS, COLUMNS, PROMPT_TOKENS = 16, 2048, 64
_GRIDS = ("IQ3_S recoded", "IQ2_S recoded", "IQ2_XXS recoded", "IQ2_XXS")
TYPES = ("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", *_GRIDS)
FEATURES = {"sdot": ("dotprod",), "i8mm": ("dotprod", "i8mm")}

_IS_SPILL = re.compile(r"(ld|st)u?[rp]\s+[qds]\d+,.*\[sp\b").match
_PROGRAM = "static char memory[4][1 << 21] __attribute__((aligned(64)));\n{}\nint main(void) {{ {} }}\n"


@dataclass(frozen=True)
class Count:
    instructions: int
    spills: int


class Tools:
    """Debian's cross compiler and qemu."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self._root = from_debian("arm-compiler", "g++-aarch64-linux-gnu", "binutils-aarch64-linux-gnu")
        self._qemu = from_debian("qemu", "qemu-user-static") / "usr/bin/qemu-aarch64-static"

    def run(self, tool: str, *arguments: object) -> str:
        env = os.environ | {"LD_LIBRARY_PATH": str(self._root / "usr/lib/x86_64-linux-gnu")}
        return call(self._root / f"usr/bin/aarch64-linux-gnu-{tool}", *arguments, env=env)

    def count(self, declarations: str, statements: str, objects: Sequence[Path], prefix: str) -> Count:
        """Of the functions of `objects`, in a program that calls one whose name has that prefix."""
        source, program, log = (self.work / name for name in ("main.c", "main", "log"))
        source.write_text(_PROGRAM.format(declarations, statements), "utf-8")
        flags = ("-O1", "-static", "-Wl,--gc-sections", f"--sysroot={self._root}")
        self.run("gcc", *flags, source, *objects, "-o", program)
        step = "-one-insn-per-tb" if "-one-insn-per-tb" in call(self._qemu, "-h") else "-singlestep"
        subprocess.run(
            [self._qemu, "-cpu", "max", step, "-d", "exec,nochain", "-D", log, program], check=True
        )
        trace = re.findall(r"\[\w+/(\w+)/\S*\] ?(.*)", log.read_text("utf-8"))
        inside = [index for index, (_, function) in enumerate(trace) if function.startswith(prefix)]
        runs = Counter({int(at, 16): n for (at, _), n in Counter(trace[inside[0] : inside[-1] + 1]).items()})
        span = f"--start-address={min(runs)}", f"--stop-address={max(runs) + 4}"
        listing = self.run("objdump", "-d", "--no-show-raw-insn", *span, program)
        code = {int(at, 16): text for at, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE)}
        # What runs only once for each call or for each four rows, such as saving registers, is no spill.
        spills = sum(times for at, times in runs.items() if times > ROWS // 4 and _IS_SPILL(code[at]))
        return Count(runs.total(), spills)


def ours(tools: Tools, cpu: str, ggml_type: GGMLType, tokens: int) -> Count:
    """No branch depends on the weights or the activations, so both are zeros."""
    target, code = (
        Target("aarch64-unknown-linux-gnu", "generic", frozenset(FEATURES[cpu])),
        tools.work / "ours.o",
    )

    def load(kernel: Kernel, target: Target, *arguments: object) -> int:
        if not code.exists():
            code.write_bytes(kernel.compile(target, "kernel", *arguments))  # type: ignore[arg-type]
        return 0

    if tokens == 1:
        code.unlink(missing_ok=True)
    data, batches = np.zeros((1, tiled_bytes(ggml_type, ROWS, COLUMNS)), np.uint8), Batches.empty(tokens, 1)
    x = (quantized_rows if ggml_type.is_quantized else float_rows)(tokens, COLUMNS)
    batches.cover(tokens)
    with (
        patch("quantkit.kernels.cpu.compiler.target._target_named", lambda _: target),
        patch.object(Kernel, "_load", load),
    ):
        matrix = Matrix(data, ggml_type, ROWS, COLUMNS, tiled=True)
        kernel, jobs = (
            matrix.multiply(float_rows(tokens, ROWS), x, batches),
            matrix.jobs * int(batches.count[0]),
        )
    arrays, lines = (
        {array.ctypes.data: array for array in kernel.arrays},
        ["void kernel(long *, long, void *);"],
    )
    for address, array in arrays.items():
        numbers = ", ".join(map(str, array.flat)) if array.dtype == np.int64 else "0"
        lines.append(f"static long at{address}[1 << 17] = {{{numbers}}};")
    slots = ", ".join(f"(long) at{slot}" if slot in arrays else str(slot) for slot in kernel.slots.tolist())
    statements = (
        f"long slots[] = {{{slots}}}; for (int job = 0; job < {jobs}; job++) kernel(slots, job, memory);"
    )
    return tools.count("\n".join(lines), statements, [code], "kernel")


def compile_ggml(tools: Tools, source: Path, cpu: str) -> list[Path]:
    """With the flags of its release build. The objects are kept."""
    folder, objects = source / "ggml/src/ggml-cpu", []
    flags = [
        "-O3",
        "-DNDEBUG",
        "-D_GNU_SOURCE",
        f"-march=armv8.2-a+{'+'.join(FEATURES[cpu])}",
        "-ffunction-sections",
    ]
    flags += [f"-I{path}" for path in (folder, folder.parent, source / "ggml/include")]
    for tool, path in (("gcc", folder / "arch/arm/quants.c"), ("g++", folder / "arch/arm/repack.cpp")):
        objects.append(BUILD / f"ggml-{cpu}-{hashlib.sha256(path.read_bytes()).hexdigest()[:16]}.o")
        if not objects[-1].exists():
            tools.run(tool, *flags, "-c", path, "-o", objects[-1])
    return objects


def theirs(tools: Tools, objects: list[Path], cpu: str, ggml_type: GGMLType, tokens: int) -> Count:
    """The kernel for reordered weights that ggml chooses on that CPU. A type with none has a dot product."""
    symbols, name = tools.run("nm", "--defined-only", *objects), ggml_type.name.split()[0]
    kind, rows = "gemv" if tokens == 1 else "gemm", 8 if name.endswith("_K") else 4
    for depth in (8, 4) if cpu == "i8mm" else (4,):
        if found := re.search(rf" T (ggml_{kind}_{name}_{rows}x{depth}_q8_.)$", symbols, re.I | re.M):
            arguments = f"{COLUMNS}, memory[0], {ROWS}L, memory[1], memory[2], {tokens}, {ROWS}"
            return tools.count(f"void {found[1]}();", f"{found[1]}({arguments});", objects, found[1])
    if not (found := re.search(rf" T (ggml_vec_dot_{name}_q8_.)$", symbols, re.I | re.M)):
        raise click.ClickException(f"ggml has no Arm kernel for {name}.")
    arguments = f"{COLUMNS}, memory[0], 0L, memory[1], 0L, memory[2], 0L, 1"
    one = tools.count(f"void {found[1]}();", f"{found[1]}({arguments});", objects, found[1])
    return Count(one.instructions * ROWS * tokens, one.spills * ROWS * tokens)


def _type_named(name: str) -> GGMLType:
    return next((each for each in RECODED_TYPES.values() if each.name == name), None) or type_named(name)


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--type", "names", multiple=True, default=TYPES)
@click.option("--cpu", "cpus", multiple=True, type=click.Choice(list(FEATURES)), default=list(FEATURES))
def main(source: Path, names: Sequence[str], cpus: Sequence[str]) -> None:
    click.echo(f"Instructions for 1,000 products, and spills among them. {ROWS} rows of {COLUMNS} columns.")
    click.echo(f"| CPU | Type | Decoding | ggml | {PROMPT_TOKENS} tokens | ggml |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as work:
        tools = Tools(Path(work))
        for cpu in cpus:
            objects = compile_ggml(tools, source, cpu)
            for ggml_type in map(_type_named, names):
                cells = [cpu, ggml_type.name]
                for tokens in (1, PROMPT_TOKENS):
                    unit = ROWS * COLUMNS * tokens / 1000
                    for count in (
                        ours(tools, cpu, ggml_type, tokens),
                        theirs(tools, objects, cpu, ggml_type, tokens),
                    ):
                        cells.append(
                            f"{count.instructions / unit:.0f}"
                            + f" ({count.spills / unit:.1f})" * bool(count.spills)
                        )
                click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
