"""What is done with one fuzzed input. Each function must return or raise `quantkit.Error`."""

import json
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from quantkit.convert.checkpoint import Checkpoint, outlined
from quantkit.convert.editing import copied_tensors
from quantkit.convert.weights import find_weights
from quantkit.errors import Error
from quantkit.evaluate.forecast import Forecaster
from quantkit.format import open_gguf
from quantkit.format.header import read_header
from quantkit.format.headers_only import Beginning, file_of
from quantkit.format.output import Output
from quantkit.format.report import report
from quantkit.format.scan import scan
from quantkit.format.summary import summarize
from quantkit.quantizer.importance_files import read_importance
from quantkit.quantizer.quantization import Quantization
from quantkit.quantizer.recipes import plain_recipe_named
from quantkit.quantizer.selection import Selection
from quantkit.runtime.options.rules import parse_overrides
from quantkit.runtime.options.rules_file import read_placement_options
from quantkit.runtime.options.settings import Settings
from quantkit.text.tokenizer import Tokenizer

SHAPES = {"blk.0.attn_q.weight": (8, 2), "blk.0.ffn_up_exps.weight": (3, 8, 2), "token_embd.weight": (9, 2)}


def _saved(path: Path, data: bytes) -> Path:
    """As a new file, since an exception may still hold a map of the last one."""
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def header(data: bytes, folder: Path) -> None:
    """A GGUF file: what `inspect --check` does, and a rewrite that must read back the same."""
    with open_gguf(_saved(folder / "model.gguf", data)) as file:
        assert all(tensor.data.size == tensor.nbytes for tensor in file.tensors.values())
        described = summarize(file, scan(file, lambda done, total: None))
        # Encoding fails on the lone surrogates that other programs refuse.
        json.dumps(described, allow_nan=False, ensure_ascii=False).encode()
        "".join(report(file, with_tensors=True)).encode()
        (copy,) = Output(file.path).lay_out(file.typed_metadata(), copied_tensors(file))
        again = read_header(Beginning(file.path, copy.header, copy.size))
        assert [(e.name, e.shape) for e in again.entries] == [(n, t.shape) for n, t in file.tensors.items()]
        assert all(
            repr(field) == repr(file.metadata.fields[key]) or _has_nan(field.value)
            for key, field in again.fields.items()
        )


def _has_nan(value: object) -> bool:
    """Python's floats do not keep every bit of one."""
    return "nan" in repr(getattr(value, "items", value))


def importance(data: bytes, folder: Path) -> None:
    """An importance file of either format: if it suits a model, its weights can be used."""
    found = read_importance(_saved(folder / "importance", data))
    found.check("the model", SHAPES)
    for name, shape in SHAPES.items():
        weights = found.weights(name, shape)
        assert weights is None or (np.isfinite(weights).all() and weights.min() >= 0 and weights.any())


def rules(data: bytes, folder: Path) -> None:
    """The same text as -ot and as a placement file, whose rules are then matched."""
    with suppress(Error):
        parse_overrides(data.decode("utf-8", "surrogateescape"))
    for rule in read_placement_options(_saved(folder / "rules.yaml", data)).rules:
        list(filter(rule.pattern.search, [*SHAPES, "blk.10.ffn_gate_inp_shexp.weight.in_a_long_name"]))


def safetensors(data: bytes, folder: Path) -> None:
    """The JSON that opens a safetensors file."""
    _saved(folder / "model.safetensors", struct.pack("<Q", len(data)) + data + bytes(range(256)))
    for weight in find_weights(folder).values():
        weight.check((2, 4))
        assert weight.read(0, 2).shape == (2, 4)


def model(data: bytes, folder: Path) -> None:
    """A whole model's header: what `tokenize`, `quantize --dry-run` and `plan` make of its keys."""
    file = file_of([read_header(Beginning(folder / "model.gguf", data, 1 << 40))])
    with suppress(Error):
        tokenizer = Tokenizer(file)
        tokenizer.decode(tokenizer.encode("the naïve 猫<|im_end|>"))
    with suppress(Error):
        Quantization(Selection(plain_recipe_named("Q4_K_M")), Output(folder / "out.gguf")).plan(file)
    planned = Forecaster(Settings(ram=1 << 33, vram=[1 << 32]), None, None).report("model", file)
    json.dumps(planned, allow_nan=False)


def checkpoint(data: bytes, folder: Path) -> None:
    """A checkpoint's JSON files, as one object with their names as keys: the header that they convert to."""
    for name, content in json.loads(data).items():
        _saved(folder / name, json.dumps(content).encode())
    outlined(Checkpoint(folder, "checkpoint"), "Q4_K_M")


TARGETS: dict[str, Callable[[bytes, Path], None]] = {
    target.__name__: target for target in (header, importance, rules, safetensors, model, checkpoint)
}
