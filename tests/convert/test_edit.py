"""`quantkit edit`. The gguf package and llama.cpp read what it writes."""

import json

import gguf
import numpy as np
import pytest
from gguf import GGUFValue
from gguf import GGUFValueType as Kind

from quantkit.format import TensorSource, open_gguf, write_gguf
from quantkit.reference.types import GGMLType
from tests.commands import run_cli
from tests.tiny_models import CHATML, write_llama

EOS, TEMPLATE = "tokenizer.ggml.eos_token_id", "tokenizer.chat_template"
NEW_TEMPLATE = "{% for m in messages %}\né {{ m.content }}\n{% endfor %}"
KEYS = {
    "x.small": GGUFValue(3, Kind.UINT8),
    "x.wide": GGUFValue(0.1, Kind.FLOAT64),
    "x.list": GGUFValue([1, 2], Kind.ARRAY, Kind.INT16),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("edit") / "model.gguf", types="Q8_0", metadata=KEYS)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "résultat ici").mkdir()
    return tmp_path / "résultat ici" / "out.gguf"


def edit(model, out, *options):
    result = run_cli("edit", model, "-o", out, *options)
    assert result.exit_code == 0, result.stderr
    return result


def contents(path):
    return [(t.name, t.type, t.shape, t.data.tobytes()) for t in open_gguf(path).tensors.values()]


@pytest.mark.parametrize(
    ("setting", "kinds", "value"),
    [
        ("x.small=200", [Kind.UINT8], 200),
        ("x.small=int:7", [Kind.UINT8], 7),
        ("x.small=INT64:-7", [Kind.INT64], -7),
        ("x.small=str:7", [Kind.STRING], "7"),
        ("x.wide=2", [Kind.FLOAT64], 2.0),
        ("x.list=[-5, 6, 7]", [Kind.ARRAY, Kind.INT16], [-5, 6, 7]),
        ("general.name=a=b: é", [Kind.STRING], "a=b: é"),
        ("general.name=7", [Kind.STRING], "7"),
        ("general.name=[draft]", [Kind.STRING], "[draft]"),
        ("general.version=1.5", [Kind.STRING], "1.5"),
        ("llama.rope.scaling.factor=4", [Kind.FLOAT32], 4.0),
        ("tokenizer.ggml.add_bos_token=True", [Kind.BOOL], True),
        ("tokenizer.ggml.add_eos_token=0", [Kind.BOOL], False),
        (f"{EOS}=511", [Kind.UINT32], 511),
        (f"{EOS}=<|im_start|>", [Kind.UINT32], 1),
        ("tokenizer.ggml.eot_token_id=<|im_end|>", [Kind.UINT32], 2),
        ("y.count=5", [Kind.UINT32], 5),
        ("y.count=-5", [Kind.INT32], -5),
        ("y.ratio=2.5e-1", [Kind.FLOAT32], 0.25),
        ("y.text=https://example.org", [Kind.STRING], "https://example.org"),
        ('general.tags=["a", "é"]', [Kind.ARRAY, Kind.STRING], ["a", "é"]),
        ("y.list=float64:[1, 2]", [Kind.ARRAY, Kind.FLOAT64], [1.0, 2.0]),
    ],
)
def test_a_key_gets_its_value_and_type_and_nothing_else_changes(setting, kinds, value, model, out):
    key = setting.partition("=")[0]
    assert key in edit(model, out, "--set", setting).stdout
    field = gguf.GGUFReader(out).fields[key]
    assert (field.types, field.contents()) == (kinds, value)
    old, new = ({k: v for k, v in open_gguf(p).metadata.fields.items() if k != key} for p in (model, out))
    assert list(old.items()) == list(new.items())
    assert contents(out) == contents(model)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        (["--set", "x.small=256"], 1, "beyond the range of uint8"),
        (["--set", "x.small=1.5"], 1, "its type is uint8"),
        (["--set", "x.small=[1]"], 1, "it is one uint8"),
        (["--set", "x.list=1"], 1, "it is an array"),
        (["--set", 'x.list=[1, "a"]'], 1, "its type is int16"),
        (["--set", "x.list=[1,"], 1, "x.list cannot be"),
        (["--set", "x.wide=nan"], 1, "its type is float64"),
        (["--set", "y.big=1e39"], 1, "beyond the range"),
        (["--set", "tokenizer.ggml.add_bos_token=maybe"], 1, "its type is bool"),
        (["--set", f"{EOS}=512"], 1, "ids 0 to 511"),
        (["--set", f"{EOS}=<eos>"], 1, "neither an id nor a token"),
        (["--set", 'tokenizer.ggml.tokens=["a"]'], 1, "one item for each token"),
        (["--set", f"{TEMPLATE}={{% if %}}"], 1, "does not compile"),
        (["--set", f"{TEMPLATE}= "], 1, "no chat template"),
        (["--set", "general.alignment=24"], 1, "power of two"),
        (["--set", "split.count=2"], 1, "--shard-size"),
        (["--set", "a key=1"], 1, "cannot be a key"),
        (["--remove", "general.nmae"], 1, "nearest: 'general.name'"),
        (["--chat-template", "absent.jinja"], 1, "absent.jinja"),
        (["--set", "x.small"], 2, "KEY=VALUE"),
        (["--set", "x.small=1", "--remove", "x.small"], 2, "Drop one"),
    ],
)
def test_what_would_be_wrong_is_refused(options, status, words, model, out):
    result = run_cli("edit", model, "-o", out, *options)
    assert (result.exit_code, result.stdout, list(out.parent.iterdir())) == (status, "", [])
    assert words in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "llama.block_count=3"], "not after this edit"),
        (["--remove", "tokenizer.ggml.tokens"], "not after this edit"),
        (["--set", "General.Name=x"], "nearest: 'general.name'"),
        (["--set", f"{TEMPLATE}=chatml"], "no Jinja"),
        (["--set", f"{TEMPLATE}={{{{ 1 }}}}"], "leaves the user's message out"),
    ],
)
def test_what_is_probably_a_slip_is_done_with_a_warning(options, words, model, out):
    assert words in edit(model, out, *options).stderr


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.jinja", NEW_TEMPLATE, "utf-8-sig"),
        ("a.txt", NEW_TEMPLATE, "utf-16"),
        ("tokenizer_config.json", json.dumps({"chat_template": NEW_TEMPLATE}), "utf-8"),
        ("a.json", json.dumps({"chat_template": [{"name": "default", "template": NEW_TEMPLATE}]}), "utf-8"),
    ],
)
def test_a_template_comes_from_a_file_however_it_was_saved(name, text, encoding, model, out, tmp_path):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert edit(model, out, "--chat-template", tmp_path / name, "--remove", "x.list").stderr == ""
    metadata = open_gguf(out).metadata
    assert (metadata[TEMPLATE], "x.list" in metadata) == (NEW_TEMPLATE, False)
    assert open_gguf(model).metadata[TEMPLATE] == CHATML


@pytest.mark.parametrize("alignment", [None, 128])
def test_shards_load_in_llama_cpp_and_merge_into_the_same_bytes(alignment, tmp_path, out, llama_cpp):
    model = write_llama(
        tmp_path / "model.gguf", types="Q8_0", metadata={"general.alignment": alignment} if alignment else {}
    )
    # The embedding fits this only without the metadata, which so gets a shard of its own.
    edit(model, out.with_name("long name " * 8 + ".gguf"), "--shard-size", 141_000)
    shards = sorted(out.parent.iterdir())
    assert max(shard.stat().st_size for shard in shards) <= 141_000
    assert not gguf.GGUFReader(shards[0]).tensors
    np.testing.assert_array_equal(llama_cpp.logits(shards[0], [3, 4, 5]), llama_cpp.logits(model, [3, 4, 5]))
    edit(shards[2], out)
    assert out.read_bytes() == model.read_bytes()


def test_llama_cpps_shards_merge_and_it_merges_ours(model, out, tmp_path, llama_cpp):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, model, tmp_path / "theirs")
    edit(tmp_path / "theirs-00002-of-00003.gguf", out)
    assert out.read_bytes() == model.read_bytes()
    assert "will exceed" in edit(model, tmp_path / "ours", "--shard-size", "100K").stderr
    llama_cpp.run("llama-gguf-split", "--merge", min(tmp_path.glob("ours-*")), tmp_path / "merged.gguf")
    assert contents(tmp_path / "merged.gguf") == contents(model)


def test_unknown_types_and_odd_values_survive_splitting_and_merging(tmp_path, out):
    def tensor(type_id, shape, size):
        data = np.random.default_rng(type_id).integers(0, 256, size, np.uint8)
        return TensorSource(f"t{type_id}", GGMLType("", type_id, 1, data.dtype), shape, [data].copy, size)

    keys = {
        "stray": GGUFValue(b"\xff\xfe", Kind.STRING),
        "empty": GGUFValue([], Kind.ARRAY, Kind.INT64),
        "nested": GGUFValue([GGUFValue([1], Kind.ARRAY, Kind.INT8)], Kind.ARRAY, Kind.ARRAY),
    }
    tensors = [tensor(156, (4, 256), 1000), tensor(42, (16, 128), 544), tensor(0, (1, 4, 8), 128)]
    write_gguf(model := tmp_path / "model.gguf", keys, [*tensors, tensor(36, (8, 512), 1056)])
    edit(model, tmp_path / "split.gguf", "--shard-size", 1300)
    edit(min(tmp_path.glob("split-*")), out)
    assert out.read_bytes() == model.read_bytes()


def test_a_new_template_replaces_the_named_ones(model, out, tmp_path):
    named = tmp_path / "named.gguf"
    edit(model, named, "--set", f"{TEMPLATE}.tool_use=string:{NEW_TEMPLATE}")
    (tmp_path / "new.jinja").write_text(NEW_TEMPLATE, "utf-8")
    assert "tool_use" in edit(named, out, "--chat-template", tmp_path / "new.jinja").stdout
    assert [key for key in open_gguf(out).metadata if key.startswith(TEMPLATE)] == [TEMPLATE]
