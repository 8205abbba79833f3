"""llama.cpp as an oracle: its programs, its quantizer and its logits."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CHECKOUT = Path(__file__).resolve().parent.parent

_NEEDS_IMPORTANCE = re.compile("IQ1_.|IQ2_.+|IQ3_XX?S|Q2_K_S", re.IGNORECASE)
_CALIBRATION_TEXT = " ".join(
    f"On day {day} the river rose {day * 37 % 101} inches, and nobody in town could say why."
    for day in range(40)
)


class LlamaCppMissingError(Exception):
    pass


class LlamaCpp:
    """An installation: a prefix with `bin`, and for `logits` also `lib` and `include`."""

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix.resolve()

    def library(self, name: str) -> Path:
        """The shared library `name`, such as "ggml-base". A build tree keeps them in `bin`."""
        for folder in ("lib", "bin"):
            for file_name in (f"lib{name}.so", f"lib{name}.dylib", f"{name}.dll"):
                if (path := self.prefix / folder / file_name).exists():
                    return path
        raise FileNotFoundError(f"{self.prefix} has no shared library {name}")

    def run(self, program: str, *args: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run a program such as "llama-tokenize". With `check`, a failure raises with the end of its log."""
        return _run([self.prefix / "bin" / program, *args], check)

    @cached_property
    def recipes(self) -> dict[str, int]:
        """Every name that llama-quantize offers, aliases included, and its file type."""
        usage = self.run("llama-quantize", "--help", check=False).stdout
        return {name: int(n) for n, name in re.findall(r"^ *(\d+) +or +(\w+) *:", usage, re.MULTILINE)}

    def quantize(self, source: Path, target: Path, recipe: str, *options: object) -> Path:
        """Run llama-quantize, measuring an importance matrix first if the recipe cannot do without."""
        with nullcontext() if "--imatrix" in options else self.importance_for(source, recipe) as matrix:
            importance = ("--imatrix", matrix) if matrix else ()
            self.run("llama-quantize", *importance, *options, source, target, recipe)
        return target

    @contextmanager
    def importance_for(self, source: Path, recipe: str) -> Iterator[Path | None]:
        """A temporary file from llama-imatrix, or None if the recipe can do without."""
        if not _NEEDS_IMPORTANCE.fullmatch(recipe):
            yield None
            return
        with tempfile.TemporaryDirectory() as folder:
            text, matrix = Path(folder, "text.txt"), Path(folder, "importance.gguf")
            text.write_text(_CALIBRATION_TEXT, encoding="utf-8")
            sizes = ("-c", 64, "-b", 64, "--chunks", 2, "-t", 1)
            self.run("llama-imatrix", "-m", source, "-f", text, "-o", matrix, "--no-ppl", *sizes)
            yield matrix

    def logits(
        self,
        path: Path,
        tokens: Iterable[int],
        *,
        kv_type: str = "F32",
        rope_scaling: str | None = None,
        rope_scale: float | None = None,
        yarn_orig_ctx: int | None = None,
        threads: int = 1,
        lora: dict[Path, float] | None = None,
    ) -> NDArray[np.float32]:
        """Give float32 [tokens, vocab] from an empty cache, with flash attention off.

        `kv_type` is F32 or F16. The RoPE options act as llama.cpp's flags of the same names do.
        """
        ids = [int(token) for token in tokens]
        settings: dict[str, float] = {"n_threads": threads, "n_threads_batch": threads, "flash_attn_type": 0}
        settings["type_k"] = settings["type_v"] = ("F32", "F16").index(kv_type.upper())
        if rope_scaling is not None:
            settings["rope_scaling_type"] = ("none", "linear", "yarn").index(rope_scaling)
        if rope_scale is not None:
            settings["rope_freq_scale"] = 1 / rope_scale
        if yarn_orig_ctx is not None:
            settings["yarn_orig_ctx"] = yarn_orig_ctx
        return self._decode(path, ids, settings, lora)[0]

    def context_log(self, path: Path, **settings: float) -> str:
        """What it prints on making a context with those fields of llama_context_params."""
        return self._decode(path, [0], settings, None)[1]

    def _decode(
        self, path: Path, ids: list[int], settings: dict[str, float], lora: dict[Path, float] | None
    ) -> tuple[NDArray[np.float32], str]:
        # Another process, because llama.cpp aborts on a model it dislikes and brings its own OpenMP.
        with tempfile.TemporaryDirectory() as folder:
            request, output = Path(folder, "request.json"), Path(folder, "logits.f32")
            arguments = {
                "library": str(self.library("llama")),
                "header": str(self.prefix / "include" / "llama.h"),
                "model": str(path),
                "tokens": ids,
                "settings": settings,
                "adapters": {str(adapter): scale for adapter, scale in (lora or {}).items()},
                "output": str(output),
            }
            request.write_text(json.dumps(arguments), encoding="utf-8")
            done = _run([sys.executable, "-I", Path(__file__).with_name("libllama.py"), request])
            return np.fromfile(output, np.float32).reshape(len(ids), -1), done.stderr


def _run(command: Sequence[object], check: bool = True) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if check and done.returncode:
        raise RuntimeError(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


@cache
def find_llama_cpp() -> LlamaCpp:
    """Use the prefix in QUANTKIT_LLAMA_CPP, or else conda-forge's build, installed under build/."""
    if chosen := os.environ.get("QUANTKIT_LLAMA_CPP"):
        if not shutil.which("llama-quantize", path=Path(chosen, "bin")):
            raise FileNotFoundError(f"QUANTKIT_LLAMA_CPP is {chosen}, which has no bin/llama-quantize.")
        return LlamaCpp(Path(chosen))
    folder = CHECKOUT / "build" / "llama.cpp"
    installed = sorted(folder.glob("*/installed"))
    return LlamaCpp(installed[0].parent if installed else _install(folder))


def _install(folder: Path) -> Path:
    remedy = "set QUANTKIT_LLAMA_CPP to the prefix of a llama.cpp installation"
    if not (micromamba := shutil.which("micromamba")):
        raise LlamaCppMissingError(f"llama.cpp is missing: install micromamba, or {remedy}")
    # A conda prefix cannot be renamed into place, so each attempt has its own and marks it when whole.
    prefix = folder / secrets.token_hex(4)
    channel = ("--override-channels", "-c", "conda-forge")
    done = _run([micromamba, "create", "-y", "-q", "-p", prefix, *channel, "llama.cpp=*=cpu*"], check=False)
    if done.returncode:
        shutil.rmtree(prefix, ignore_errors=True)
        cause = " ".join(done.stderr.split())[-200:]
        raise LlamaCppMissingError(f"micromamba could not install llama.cpp ({cause}): {remedy}")
    (prefix / "installed").touch()
    return prefix
