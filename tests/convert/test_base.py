"""What `perplexity --base` compares with."""

import json

import pytest

from quantkit import Error
from quantkit.sources.origin import open_base
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.adapters import write_adapter
from tests.convert.checkpoints import write_checkpoint
from tests.convert.families import write_family
from tests.convert.test_hub import GGUF_REPO, REPO, disconnect, hub, publish  # noqa: F401
from tests.quantizer.texts import write_text

pytestmark = pytest.mark.usefixtures("cache")


def type_of_base(spec):
    with open_base(str(spec), lambda *_: None, lambda _: None) as file:
        return file.tensors["blk.0.attn_q.weight"].type


def test_a_checkpoints_q8_0_diverges_from_it(folder, convert, tmp_path):
    options = (
        "-f",
        write_text(tmp_path / "t.txt"),
        "-c",
        32,
        "--chunks",
        1,
        "--backend",
        "reference",
        "--json",
    )
    got, want = (
        json.loads(run_cli("perplexity", folder, "--base", base, *options).stdout)
        for base in (folder, convert(folder, "F32").path)
    )
    assert got == want
    assert got["kl_mean"] > 1e-5


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16"])
def test_a_checkpoint_keeps_its_own_type_unless_a_quant_is_named(dtype, tmp_path):
    write_checkpoint(tmp_path / "m", dtype)
    assert (type_of_base(tmp_path / "m"), type_of_base(tmp_path / "m:Q8_0")) == (dtype, "Q8_0")


def test_computed_weights_get_f16s_digits(tmp_path):
    write_adapter(tmp_path / "a", write_checkpoint(tmp_path / "a", "BF16"))
    write_family(tmp_path / "b", "qwen3moe-fp8")
    assert type_of_base(tmp_path / "a") == type_of_base(tmp_path / "b") == "F16"


def test_a_checkpoint_on_the_hub_whose_q8_0_is_cached(hub, disconnect):  # noqa: F811
    resolve_model(REPO)
    assert type_of_base(REPO) == "F32"
    disconnect()
    assert type_of_base(REPO) == "F32"


def test_a_repository_of_gguf_files(publish):  # noqa: F811
    publish("tiny-Q8_0.gguf", "Q8_0")
    publish("mmproj-BF16.gguf", "BF16")
    for _ in ("on the hub", "cached"):
        with pytest.raises(Error, match=r"No unquantized model.*Q8_0 tensors"):
            type_of_base(GGUF_REPO)
        assert type_of_base(f"{GGUF_REPO}:Q8_0") == "Q8_0"
    publish("tiny-F16.gguf", "F16")
    assert type_of_base(GGUF_REPO) == "F16"
