"""Files with `prism.hadamard.*` keys. Each is a plain model, rotated here with the dense matrix."""

import re
from functools import reduce

import numpy as np
import pytest

import quantkit
from quantkit import graph
from quantkit.kernels.cpu import rowwise
from quantkit.kernels.cpu.compiler.memory import float_rows
from quantkit.kernels.cpu.hadamard import hadamard
from quantkit.kernels.cpu.parallel.program import run_once
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli
from tests.kernels.harness import nmse
from tests.rewriting import largest_difference, logits, require_recent, values_of
from tests.runtime.common import F16_CACHE_ERROR, some_tokens
from tests.runtime.routing import decisive_tokens
from tests.tiny_models import CASES

_ROTATED = re.compile(
    r"(^output|attn_([qkv]|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_out)\.weight"
)
VARIANTS = {
    "llama": {"block": 256, "tied": True},
    "qwen3": {"block": 16, "signed": False},
    "qwen35moe": {"block": 128},
}


def sylvester(block):
    return reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * (block.bit_length() - 1), np.ones((1, 1)))


def write_pair(folder, case, block, signed=True, tied=False, **changes):
    """The plain model and the rotated one. `changes` are to the keys."""
    dropped = {"output.weight": None} if tied else {}
    plain = case.write(folder / "plain.gguf", tensors=dropped)
    values, rng = values_of(plain), np.random.default_rng(0)
    names = [name for name in values if _ROTATED.search(name)]
    widths = sorted({values[name].shape[-1] for name in names})
    signs = {width: rng.choice([-1, 1] if signed else [1], width) for width in widths}
    tensors = {}
    for name in [*names, "token_embd.weight"]:
        weights = values[name]
        if "ssm_out" in name:  # as in the checkpoint, the value heads of one key head lie together
            heads, groups = (case.keys[f"ssm.{key}"] for key in ("time_step_rank", "group_count"))
            weights = weights.reshape(len(weights), heads // groups, groups, -1).swapaxes(1, 2)
        flipped = weights.reshape(values[name].shape) * signs[values[name].shape[-1]]
        tensors[name] = (flipped.reshape(-1, block) @ sylvester(block)).reshape(flipped.shape).astype("f4")
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit" if signed else "identity",
        "sign_widths": widths if signed else None,
        "sign_values": np.concatenate(list(signs.values())).tolist() if signed else None,
        "weight_names": names,
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    } | changes
    metadata = {f"prism.hadamard.{key}": value for key, value in keys.items()}
    return plain, case.write(folder / "rotated.gguf", metadata=metadata, tensors=tensors | dropped)


@pytest.fixture(scope="module", params=VARIANTS)
def pair(request, tmp_path_factory):
    plain, rotated = write_pair(
        tmp_path_factory.mktemp("pair"), CASES[request.param], **VARIANTS[request.param]
    )
    return plain, rotated, decisive_tokens(plain, 6) if "moe" in request.param else some_tokens(6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_it_gives_the_plain_models_logits(pair, backend):
    plain, rotated, tokens = pair
    want = logits(plain, tokens)
    assert largest_difference(logits(rotated, tokens, backend), want) < F16_CACHE_ERROR * want.std() / 2


def test_it_gives_llama_cpps_logits(pair, llama_cpp):
    require_recent(llama_cpp, b"prism.hadamard.version")
    _, rotated, tokens = pair
    want = llama_cpp.logits(rotated, tokens)
    assert largest_difference(logits(rotated, tokens), want) < F16_CACHE_ERROR * want.std() / 2


def test_a_block_of_the_size_that_real_files_have():
    x, out = np.random.default_rng(0).standard_normal((2, 3072), np.float32), float_rows(2, 3072)
    run_once(rowwise.call(hadamard, (out, None), 3072, x, block=1024), 2, threads=1)
    np.testing.assert_allclose(
        out[:, :3072], (x.reshape(-1, 1024) @ sylvester(1024)).reshape(2, -1), atol=1e-5
    )


def test_matrices_with_one_input_share_its_transform(tmp_path):
    _, rotated = write_pair(tmp_path, CASES["llama"].but({"block_count": 1}), 64)
    nodes = Engine(quantkit.open(rotated), Settings()).recording.nodes
    assert sum(isinstance(node, graph.Hadamard) for node in nodes) == 1 + 4 + 1


@pytest.mark.parametrize("calibrated", [False, True])
def test_quantizing_keeps_the_rotation(tmp_path, calibrated):
    plain, rotated = write_pair(tmp_path, CASES["llama"].but({"block_count": 1}), 64)
    (text := tmp_path / "text.txt").write_text("The river rose, and nobody could say why. " * 9)
    options = ["--calibration", text, "-c", 32, "--chunks", 2, "--device", "cpu"] * calibrated
    result = run_cli("quantize", rotated, "-o", tmp_path / "out.gguf", "--type", "Q8_0", *options)
    assert result.exit_code == 0, result.stderr
    assert nmse(logits(tmp_path / "out.gguf", some_tokens(8)), logits(plain, some_tokens(8))) < 2e-3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"version": 3}, "version = 3"),
        ({"transform": "paley"}, "transform = 'paley'"),
        ({"block_size": 48}, "not a power of two"),
        ({"block_size": 1024}, "does not divide"),
        ({"sign_values": [1, 0]}, "one row of 1 and -1"),
        ({"sign_widths": [32], "sign_values": [1] * 32}, "sign_widths lacks"),
        ({"weight_names": ["blk.0.attn_norm.weight"]}, "a rotated blk.0.attn_norm.weight"),
        ({"weight_names": ["blk.7.attn_q.weight"]}, "which the file lacks"),
        ({"weight_names": ["blk.0.ffn_up_exps.weight"]}, "only one of"),
        ({"tied_output": True}, "tied_output and version 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, changes, words):
    case = CASES["llama-experts" if "only one" in words else "llama"].but({"block_count": 1})
    with pytest.raises(quantkit.Error, match=words):
        quantkit.load(write_pair(tmp_path, case, 32, **changes)[1], backend="reference")
