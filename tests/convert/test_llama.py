import gguf
import numpy as np
import pytest

from quantkit.quantizer import source
from tests.commands import run_cli
from tests.convert.checkpoints import CONFIG, edit_json, save_weights, source_logits, write_checkpoint

ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
VARIANTS = {
    "grouped-heads": {},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "tied-with-defaults": {"tie_word_embeddings": True, "head_dim": None, "num_key_value_heads": None},
    "mistral": MISTRAL,
    "new-spelling": {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 90.0}},
    "llama3": {"rope_scaling": LLAMA3},
    "llama3-new-spelling": {"rope_theta": None, "rope_parameters": LLAMA3 | {"rope_theta": 90.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "yarn": {"rope_scaling": {"rope_type": "yarn", "beta_fast": 32, **ORIGINAL}},
}
TOKENS = np.random.default_rng(0).integers(0, 264, 100)


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
def test_llama_cpp_computes_the_source_models_logits(changes, tmp_path, convert, llama_cpp):
    weights = write_checkpoint(tmp_path / "model", **changes)
    got = llama_cpp.logits(convert(tmp_path / "model").path, TOKENS)
    np.testing.assert_allclose(got, source_logits(CONFIG | changes, weights, TOKENS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("piece_values", [1, 3 * 16 * 64 + 1, 1 << 20])
def test_each_heads_rows_become_adjacent_pairs(piece_values, tmp_path, convert, monkeypatch):
    monkeypatch.setattr(source, "PIECE_VALUES", piece_values)
    weights = write_checkpoint(tmp_path / "model", attention_bias=True)
    file = convert(tmp_path / "model")
    within_head = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15]
    for part, heads, order in [("q", 8, within_head), ("k", 2, within_head), ("v", 2, range(16))]:
        rows = [16 * head + row for head in range(heads) for row in order]
        for kind in ("weight", "bias"):
            got = file.tensors[f"blk.1.attn_{part}.{kind}"].data.view(np.float32)
            np.testing.assert_array_equal(got, weights[f"model.layers.1.self_attn.{part}_proj.{kind}"][rows])


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
@pytest.mark.parametrize("sharded", [False, True])
def test_storage_type_and_sharding_do_not_change_the_file(dtype, sharded, tmp_path, convert):
    write_checkpoint(tmp_path / "plain" / "model")
    write_checkpoint(tmp_path / "other" / "model", dtype, sharded)
    plain, other = (convert(tmp_path / name / "model").path.read_bytes() for name in ("plain", "other"))
    assert plain == other


@pytest.mark.parametrize(
    ("name", "output", "file_type"),
    [("F32", "F32", 0), ("F16", "F16", 1), ("BF16", "BF16", 32), ("Q8_0", "Q8_0", 7), ("Q4_0", "Q8_0", 2)],
)
def test_each_type_holds_the_gguf_packages_bytes(name, output, file_type, folder, convert):
    exact, file = convert(folder), convert(folder, name.lower())
    assert file.metadata["general.file_type"] == file_type
    assert len(gguf.GGUFReader(file.path).tensors) == 21
    for tensor in file.tensors.values():
        assert tensor.type == (
            "F32" if "norm" in tensor.name else output if tensor.name == "output.weight" else name
        )
        values = exact.tensors[tensor.name].data.view(np.float32)
        assert (
            tensor.data.tobytes() == gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).tobytes()
        )


@pytest.mark.parametrize("name", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_llama_cpp_runs_each_type(name, tmp_path, convert, llama_cpp):
    weights = write_checkpoint(tmp_path / "model", intermediate_size=100)
    got = llama_cpp.logits(convert(tmp_path / "model", name).path, TOKENS)
    likeness = np.corrcoef(got.ravel(), source_logits(CONFIG, weights, TOKENS).ravel())[0, 1]
    assert likeness > (0.9 if name == "Q4_0" else 0.999)


def test_the_default_type_is_f16_unless_the_model_names_one(folder, tmp_path):
    for spec, file_type in [(folder, 1), (f"{folder}:q4_0", 2)]:
        target = tmp_path / f"{file_type}.gguf"
        assert run_cli("convert", spec, "-o", target).exit_code == 0
        assert gguf.GGUFReader(target).fields["general.file_type"].contents() == file_type


def test_rows_that_blocks_do_not_divide_fall_back_and_are_reported(tmp_path, convert):
    write_checkpoint(tmp_path / "model", intermediate_size=100)
    file = convert(tmp_path / "model", "Q4_0")
    assert [t.name for t in file.tensors.values() if t.type == "F16"] == [
        f"blk.{n}.ffn_down.weight" for n in (0, 1)
    ]
    assert "rows of 100, so these fall back to F16: blk.0.ffn_down.weight, blk.1" in file.stderr
    bits = 8 * sum(t.nbytes for t in file.tensors.values()) / sum(t.size for t in file.tensors.values())
    assert f"{bits:.2f} bits per weight" in file.stderr


@pytest.mark.parametrize("saved_as", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_matrix_is_stored_once_in_the_outputs_type(saved_as, tmp_path, convert):
    weights = write_checkpoint(tmp_path / "model", tie_word_embeddings=True)
    weights[saved_as] = weights.pop("model.embed_tokens.weight")
    save_weights(tmp_path / "model" / "model.safetensors", weights)
    file = convert(tmp_path / "model", "Q4_0")
    assert "output.weight" not in file.tensors
    assert file.tensors["token_embd.weight"].type == "Q8_0"


def test_saved_rotary_frequencies_are_left_out(folder, convert):
    weights = write_checkpoint(folder)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    save_weights(folder / "model.safetensors", weights)
    assert len(convert(folder).tensors) == 21


def test_a_sliding_window_shortens_the_context_with_a_warning(folder, convert):
    edit_json(folder / "config.json", **MISTRAL, sliding_window=32)
    file = convert(folder)
    assert file.metadata["llama.context_length"] == 32
    assert "Warning" in file.stderr


def test_mistrals_window_is_4096_unless_it_is_null(folder, convert):
    edit_json(folder / "config.json", **MISTRAL, max_position_embeddings=32768)
    assert convert(folder).metadata["llama.context_length"] == 4096
    edit_json(folder / "config.json", sliding_window=None)
    assert convert(folder).metadata["llama.context_length"] == 32768


def test_rope_scaling_added_to_a_newer_config_takes_effect(folder, convert):
    newer = {"rope_type": "default", "rope_theta": 90.0}
    edit_json(folder / "config.json", rope_parameters=newer, rope_scaling={"type": "yarn", **ORIGINAL})
    metadata = convert(folder).metadata
    assert (metadata["llama.rope.scaling.type"], metadata["llama.rope.freq_base"]) == ("yarn", 90)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_model(encoding, folder, convert):
    (folder / "chat_template.jinja").write_text("é\n{{ messages }}", encoding="utf-8")
    want = convert(folder).path.read_bytes()
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    assert convert(folder).path.read_bytes() == want
