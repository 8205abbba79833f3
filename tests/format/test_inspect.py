import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest

from quantkit.format.tensor import PIECE_VALUES
from quantkit.reference.types import ALL_TYPES
from tests.commands import run_cli
from tests.format.raw import ARRAY, F32, F64, I32, STRING, Raw, blocks, counting, floats, key, pack, varied

MODEL = pack(
    [blocks("embd", "Q4_K", 3, 256), counting("norm", 256), blocks("head", "Q4_K", 1, 256)],
    [
        key("general.architecture", STRING, "llama"),
        key("epsilon", F32, 1e-5),
        key("heads", ARRAY, (I32, [0, 8])),
        key("tokens", ARRAY, (STRING, [f"t{index}" for index in range(1000)])),
        key("template", STRING, "x" * 5000),
    ],
)


def strict_json(result):
    parsed = json.loads(result.stdout, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
    json.dumps(parsed, ensure_ascii=False).encode()  # fails on lone surrogates
    return parsed


def lines(result):
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_json(saved):
    path = saved(MODEL)
    assert strict_json(run_cli("inspect", path, "--json")) == {
        "architecture": "llama",
        "parameters": 1280,
        "tensor_bytes": 1600,
        "bits_per_weight": 10.0,
        "types": {"F32": {"tensors": 1, "bytes": 1024}, "Q4_K": {"tensors": 2, "bytes": 576}},
        "unreadable_types": {},
        "files": [str(path)],
        "metadata": {
            "general.architecture": "llama",
            "epsilon": float(np.float32(1e-5)),
            "heads": [0, 8],
            "tokens": [f"t{index}" for index in range(1000)],
            "template": "x" * 5000,
        },
        "tensors": [
            {"name": "embd", "type": "Q4_K", "shape": [3, 256], "bytes": 432},
            {"name": "norm", "type": "F32", "shape": [256], "bytes": 1024},
            {"name": "head", "type": "Q4_K", "shape": [1, 256], "bytes": 144},
        ],
    }


def test_text(saved):
    result = run_cli("inspect", saved(MODEL))
    assert (result.exit_code, result.stderr) == (0, "")
    totals = {
        "Architecture llama",
        "Parameters 1,280",
        "Bits per weight 10.00",
        "Q4_K 2 1,024 576 36.0% 4.50",
    }
    assert totals | {"epsilon 1e-05", "heads [0, 8]"} <= set(lines(result))
    assert "...] (1,000 items)" in result.stdout
    assert "(5,000 characters)" in result.stdout
    assert "embd" not in result.stdout
    assert "embd Q4_K [3, 256] 432" in lines(run_cli("inspect", saved(MODEL), "--tensors"))


def test_json_spells_out_what_json_cannot_hold(saved):
    keys = [
        key("nan", F32, math.nan),
        key("scores", ARRAY, (F64, [1.0, -math.inf, math.inf])),
        key("nested", ARRAY, (ARRAY, [(I32, [1]), (F32, [math.nan])])),
        key("halves", ARRAY, (STRING, [b"\xc3", b"\xa9"])),  # valid only when joined
        key(b"\xff", STRING, b"\xfe"),
    ]
    described = strict_json(
        run_cli("inspect", saved(pack([floats(b"\xfd", [np.nan])], keys)), "--json", "--check")
    )
    assert described["metadata"] == {
        "nan": "NaN",
        "scores": [1.0, "-Infinity", "Infinity"],
        "nested": [[1], ["NaN"]],
        "halves": ["\\xc3", "\\xa9"],
        "\\xff": "\\xfe",
    }
    assert described["tensors"][0]["name"] == "\\xfd"


def test_a_file_with_nothing_in_it(saved):
    described = strict_json(run_cli("inspect", saved(pack()), "--json"))
    assert (described["architecture"], described["parameters"], described["bits_per_weight"]) == (
        None,
        0,
        None,
    )
    assert "Architecture not stated" in lines(run_cli("inspect", saved(pack()), "--tensors", "--check"))


def test_describes_what_it_cannot_run(saved):
    tensors = [counting("patch", 2, 3, 1, 2, 2), *(Raw(f"w{n}", [32], n, bytes(32)) for n in (31, 36, 156))]
    path = saved(pack(tensors, [key("general.architecture", STRING, "wan")]))
    result = run_cli("inspect", path, "--tensors")
    assert result.exit_code == 0
    for shown in ("wan", "[2, 3, 1, 2, 2]", "Q4_0_4_4 (retired id 31)", "BitNet I2_S", "unknown (id 156)"):
        assert shown in result.stdout
    described = strict_json(run_cli("inspect", path, "--json"))
    assert (described["parameters"], len(described["unreadable_types"])) == (120, 3)


@pytest.mark.parametrize("flags", [["--tensors", "--check"], ["--json", "--check"]])
def test_text_from_the_file_cannot_act_on_the_terminal(saved, flags):
    text = "\x1b[2J\r\x9b\x7f\u202e\nforged"
    keys = [key("general.architecture", STRING, text), key(text, ARRAY, (STRING, [text]))]
    result = run_cli("inspect", saved(pack([floats(text, [np.nan])], keys)), *flags)
    assert "forged" in result.stdout
    assert all(line.isprintable() and not line.startswith("forged") for line in result.output.split("\n"))


def test_check_passes_finite_values_of_every_type(saved):
    tensors = [blocks(ggml_type.name, ggml_type.name, 2, 768) for ggml_type in ALL_TYPES]
    tensors.append(Raw("beyond float32", [1], 28, np.float64(1e300).tobytes()))
    result = run_cli("inspect", saved(pack(tensors)), "--check")
    assert result.exit_code == 0
    assert "Checked 37 of 37 tensors: no NaN or Inf." in lines(result)


def test_check_names_and_counts_what_is_not_finite(saved):
    long = np.zeros(PIECE_VALUES + 2)
    long[[0, -2, -1]] = np.nan, -np.inf, np.nan
    nan_scale = Raw("scale", [32], 8, b"\x00\x7e" + bytes(32))
    path = saved(pack([counting("fine", 4), floats("long", long), nan_scale]))
    assert run_cli("inspect", path).exit_code == 0

    result = run_cli("inspect", path, "--check")
    assert result.exit_code == 1
    assert lines(result)[-2:] == ["'long': 2 NaN, 1 Inf", "'scale': 32 NaN, 0 Inf"]
    assert "NaN or Inf in tensor 'long' and 1 more" in result.stderr

    result = run_cli("inspect", path, "--check", "--json")
    assert result.exit_code == 1
    assert strict_json(result)["check"] == {
        "non_finite": [{"name": "long", "nan": 2, "inf": 1}, {"name": "scale", "nan": 32, "inf": 0}],
        "unchecked": [],
    }


def test_check_does_not_vouch_for_what_it_cannot_read(saved):
    result = run_cli("inspect", saved(pack([Raw("odd", [32], 36, bytes(32)), counting("w", 4)])), "--check")
    assert result.exit_code == 1
    assert "Checked 1 of 2 tensors: no NaN or Inf." in lines(result)
    assert "probably BitNet I2_S" in result.stderr


@pytest.mark.parametrize("content", [MODEL[:-100], MODEL[:50], b"<html>"], ids=["data", "header", "page"])
def test_a_refusal_is_one_line_on_stderr(saved, content):
    path = saved(content)
    result = run_cli("inspect", path, "--json")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert str(path) in result.stderr


def _launch(*args, **env):
    command = [sys.executable, "-X", "importtime", "-m", "quantkit", "inspect", *args]
    return subprocess.run(command, capture_output=True, env=os.environ | env, check=True)


def test_an_odd_path_through_a_cp1252_pipe(saved):
    path = saved(varied(), "Mes modèles 模型 [1].gguf")
    text = _launch(path, PYTHONIOENCODING="cp1252").stdout.decode()
    assert path.name in text
    assert '"猫"' in text
    # JSON is ASCII, so it reads the same whichever code page the other end assumes.
    described = json.loads(_launch(path, "--json", PYTHONIOENCODING="cp1252").stdout.decode("cp1252"))
    assert described["metadata"]["tokens"][2] == "猫"


def test_imports_nothing_heavy(saved):
    log = _launch(saved(MODEL), "--tensors").stderr.decode()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {
        "gguf",
        "huggingface_hub",
        "jinja2",
        "llvmlite",
        "numba",
        "rich",
        "tokenizers",
        "torch",
    }
