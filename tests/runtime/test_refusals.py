"""Each gets one line with cause and remedy, before any weight is loaded."""

import struct

import numpy as np
import pytest

import quantkit
from quantkit.runtime.engine import Engine
from tests.commands import run_cli
from tests.tiny_models import write_llama


@pytest.fixture(autouse=True)
def nothing_loads(monkeypatch):
    monkeypatch.setattr(Engine, "new_device", lambda *_: pytest.fail("weights were loaded"))


def assert_refused(path, *words, options=("-p", "hi")):
    result = run_cli("run", path, *options)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert all(word in line for word in words), line


def with_type_id(content, type_id):
    at = content.index(b"blk.1.ffn_up.weight") + len("blk.1.ffn_up.weight") + 4 + 16
    return content[:at] + struct.pack("<I", type_id) + content[at + 4 :]


DAMAGE = {
    "incomplete": lambda content: content[:-1000],
    "web page": lambda content: b"<!DOCTYPE html><html><body>Sign in</body></html>",
    "LFS": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "big-endian": lambda content: content[:4] + content[4:8][::-1] + content[8:],
    "unknown type id 156": lambda content: with_type_id(content, 156),
    "BitNet": lambda content: with_type_id(content, 36),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_files(tmp_path, tiny, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(DAMAGE[cause](tiny.read_bytes()))
    assert_refused(path, "model.gguf", cause)


def test_a_missing_shard(llama_cpp, tmp_path, tiny):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, tiny, tmp_path / "m")
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert_refused(tmp_path / "m-00001-of-00003.gguf", "m-00002-of-00003.gguf")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "architecture mamba"),
        ({"metadata": {"general.architecture": "\x1b[2Jx"}}, "\\x1b[2Jx"),
        (
            {
                "metadata": {"general.architecture": "flux", "tokenizer.ggml.model": None},
                "tensors": {"token_embd.weight": None, "patch": np.zeros((1, 2, 2, 2, 2), np.float32)},
            },
            "not a language model",
        ),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count"),
        ({"metadata": {"llama.block_count": 4_000_000_000}}, "llama.block_count"),
        ({"metadata": {"llama.block_count": 3}}, "lacks the tensor blk.2"),
        ({"metadata": {"llama.block_count": 1}}, "blk.1.attn_k.weight"),
        ({"metadata": {"llama.attention.head_count": 0}}, "head_count"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "divisor"),
        ({"metadata": {"llama.attention.head_count_kv": [2]}}, "each of 2 layers"),
        ({"metadata": {"llama.attention.key_length": 32}}, "has shape [512, 256]"),
        ({"metadata": {"llama.attention.layer_norm_rms_epsilon": float("nan")}}, "epsilon"),
        ({"metadata": {"llama.rope.dimension_count": 66}}, "dimension_count"),
        ({"metadata": {"llama.rope.freq_base": 0.0}}, "freq_base"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "longrope"),
        ({"metadata": {"tokenizer.chat_template": None}}, "--raw"),
        ({"tensors": {"token_embd.weight": None}}, "lacks the tensor token_embd"),
        ({"tensors": {"rope_freqs.weight": np.zeros(32, np.float32)}}, "rope_freqs"),
    ],
)
@pytest.mark.parametrize("mode", [("-p", "hi"), ()], ids=["prompt", "chat"])
def test_models_that_cannot_run(tmp_path, options, cause, mode):
    assert_refused(write_llama(tmp_path / "model.gguf", **options), "model.gguf", cause, options=mode)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-c", 4], "the context holds 4"),
        (["--system", "caf\udce9"], "not valid Unicode"),
        (["--backend", "reference", "-t", 2], "no threads"),
        (["--yarn-orig-ctx", 64], "only by YaRN"),
        (["--rope-scaling", "none", "--rope-scale", 2], "no effect"),
    ],
)
def test_options_that_cannot_be_honoured(tiny, options, cause):
    assert_refused(tiny, cause, options=["-p", "hi", *options])


@pytest.mark.parametrize(
    "options",
    [
        ["--raw"],
        ["--raw", "-p", "a", "--system", "b"],
        ["-p", "a", "-f", "b"],
        ["--temp", "nan"],
        ["-n", -2],
        ["-c", 10**12],
        ["-t", 5000],
        ["--device", "tpu"],
        ["--backend", "metal"],
        ["--rope-scale", 1e308],
    ],
)
def test_usage_errors(tiny, options):
    assert run_cli("run", tiny, *options).exit_code == 2


@pytest.mark.parametrize(
    "options", [{"context": -1}, {"threads": 0}, {"threads": "2"}, {"rope_scaling": "ntk"}, {"device": "tpu"}]
)
def test_load_checks_its_arguments_before_the_file(options):
    with pytest.raises(quantkit.errors.ArgumentError):
        quantkit.load("absent.gguf", **options)
