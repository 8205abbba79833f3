"""Where projectors are found, and the layouts of their files."""

import json
import re
import shutil

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType
from safetensors.numpy import load_file, save_file

import quantkit
from quantkit.errors import FormatError, UnsupportedError
from quantkit.format import TensorSource, open_gguf, write_gguf
from quantkit.sources.projector_names import projectors_for
from quantkit.sources.projectors import ARCHITECTURES
from quantkit.vision.families import _FAMILIES, projector_in
from tests.commands import run_cli
from tests.convert.checkpoints import edit_json
from tests.convert.conftest import cache  # noqa: F401
from tests.convert.test_hub import hub  # noqa: F401
from tests.images.checkpoints import asking, noise, prompt_of, write_seeing


def load(path, **options):
    return quantkit.load(path, backend="reference", **options)


def logits(model):
    return model._engine.next_logits(prompt_of(model, asking(noise(40, 30), "Hi")))


def projector_of(path):
    return open_gguf(path.with_name("mmproj-m.gguf"))


def sources(file, rename=str):
    return [
        TensorSource(rename(name), one.ggml_type, one.shape, lambda one=one: [one.data])
        for name, one in file.tensors.items()
    ]


def number(value):
    return GGUFValue(value, GGUFValueType.UINT32)


@pytest.mark.parametrize(
    ("model", "others", "want"),
    [
        ("a-Q4_K_M.gguf", "a-Q8_0 mmproj-F32 mmproj-BF16 mmproj-F16", "mmproj-F16"),
        ("a-UD-IQ2_M-00001-of-00002.gguf", "a-f16 mmproj-model-f16", "mmproj-model-f16"),
        ("a-4b.Q4_0.gguf", "b-4b b-4b.mmproj-f16 A-4B.mmproj-Q8_0", "A-4B.mmproj-Q8_0"),
        ("a-F32.gguf", "a-F16 mmproj-a-F16 mmproj-a-F32", "mmproj-a-F32"),
        ("a.gguf", "b mmproj-F16", None),
        ("a.gguf", "b mmproj-b", None),
        (None, "Q8_0/a-Q8_0 mmproj-a-Q8_0 mmproj-a-bf16", "mmproj-a-bf16"),
        (None, "a b mmproj-a mmproj-b", None),
    ],
)
def test_names(model, others, want):
    found = projectors_for(model, [*filter(None, [model]), *(f"{name}.gguf" for name in others.split())])
    assert found[:1] == ([f"{want}.gguf"] if want else [])


def test_the_search_knows_every_projectors_decoders():
    assert {name for family in _FAMILIES.values() for name in family.decoders} == {"llama", *ARCHITECTURES}


def test_a_checkpoints_projector_is_cached_once_for_all_types(tmp_path, cache):  # noqa: F811
    folder = write_seeing(tmp_path / "checkpoint", "gemma3")
    text_only = load(f"{folder}:F32", mmproj=False)._engine.file.path
    models = [load(f"{folder}:{name}")._engine for name in ("F32", "F16")]
    assert models[0].file.path == text_only
    assert models[0].vision.projector.file.path == models[1].vision.projector.file.path
    edit_json(folder / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    changed = load(f"{folder}:F32")._engine
    assert changed.file.path == text_only
    assert changed.vision.projector.file.metadata["clip.vision.image_mean"] == pytest.approx([0.1, 0.2, 0.3])


def test_a_repositorys_projector_is_fetched_once(hub, seeing):  # noqa: F811
    write_seeing(hub.root / "Owner/Checkpoint", "gemma3")
    for repo, names in {"Seeing": ["m", "mmproj-m"], "Blind": ["m"]}.items():
        (folder := hub.root / "Owner" / repo).mkdir()
        for name in names:
            shutil.copy(seeing("gemma3").with_name(f"{name}.gguf"), folder / f"{name}-F16.gguf")
    for repo in ("Checkpoint", "Seeing"):
        assert json.loads(run_cli("plan", f"Owner/{repo}", "--ram", "8G", "--json").stdout)["image_encoder"]
    assert "model.safetensors" not in hub.downloads
    want = logits(load(seeing("gemma3")))
    for _ in range(2):
        np.testing.assert_array_equal(logits(load("Owner/Seeing:F16")), want)
        np.testing.assert_array_equal(logits(load("Owner/Checkpoint:F16")), want)
        assert "No projector was found" in load("Owner/Blind:F16")._engine.why_no_images
        hub.failures["listing"] = 500, ""


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda folder: edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True),
            "do_pan_and_scan",
        ),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (
            lambda folder: save_file(
                load_file(folder / "model.safetensors") | {"vision_tower.more": np.ones(2, "f4")},
                folder / "model.safetensors",
            ),
            "vision_tower.more",
        ),
    ],
)
def test_an_encoder_that_cannot_be_converted_stops_only_images(tmp_path, cache, change, cause):  # noqa: F811
    change(folder := write_seeing(tmp_path / "checkpoint", "gemma3"))
    result = run_cli("convert", folder, "-o", tmp_path / "m.gguf")
    assert (result.exit_code, [path.name for path in tmp_path.glob("*.gguf")]) == (0, ["m.gguf"])
    assert cause in result.stderr
    with pytest.raises(UnsupportedError, match=cause):
        logits(load(f"{folder}:F16"))


def test_a_quantized_checkpoint_sees(seeing, tmp_path):
    folder, path = write_seeing(tmp_path / "checkpoint", "gemma3"), tmp_path / "m.gguf"
    assert run_cli("quantize", folder, "-o", path, "--type", "Q8_0", "--dry-run").exit_code == 0
    assert not list(tmp_path.glob("*.gguf"))
    assert run_cli("quantize", folder, "-o", path, "--type", "Q8_0").exit_code == 0
    assert np.corrcoef(logits(load(path)), logits(load(seeing("gemma3"))))[0, 1] > 0.99


def test_ollamas_file_holds_its_projector(seeing, tmp_path):
    model, projector = open_gguf(seeing("gemma3")), projector_of(seeing("gemma3"))
    names = {
        "_embd": "_embedding",
        "post_ln": "post_layernorm",
        r"\.ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        r"^mm\.": "mm.mm_",
    }

    def rename(name):
        for pattern, new in names.items():
            name = re.sub(pattern, new, name)
        return name

    sizes = {
        "block_count": 2,
        "embedding_length": 32,
        "image_size": 32,
        "patch_size": 4,
        "attention.head_count": 2,
    }
    keys = {f"gemma3.vision.{key}": number(value) for key, value in sizes.items()}
    keys |= model.typed_metadata() | {"gemma3.mm.tokens_per_image": number(16)}
    write_gguf(blob := tmp_path / "sha256-0123", keys, sources(model) + sources(projector, rename))
    np.testing.assert_array_equal(logits(load(blob)), logits(load(seeing("gemma3"))))


def test_early_files_have_up_and_down_swapped(seeing, tmp_path):
    projector = projector_of(path := seeing("smolvlm"))

    def swap(name):
        return re.sub("up|down", lambda word: "up" if word[0] == "down" else "down", name)

    write_gguf(tmp_path / "old.gguf", projector.typed_metadata(), sources(projector, swap))
    np.testing.assert_array_equal(logits(load(path, mmproj=tmp_path / "old.gguf")), logits(load(path)))


def test_nothing_in_a_projector_is_ignored(seeing, tmp_path):
    projector = projector_of(seeing("gemma3"))
    tensors = sources(projector)
    for index, (keys, more, cause) in enumerate(
        [
            ({"clip.vision.feature_layer": number(1)}, [], "feature_layer"),
            ({"clip.projector_type": GGUFValue("pixtral", GGUFValueType.STRING)}, [], "type pixtral"),
            ({"clip.vision.patch_size": number(0)}, [], "patch_size"),
            ({"clip.vision.block_count": number(3)}, [], "lacks the tensor v.blk.2"),
            ({}, sources(projector, lambda _: "v.class_embd")[:1], "v.class_embd"),
        ]
    ):
        write_gguf(path := tmp_path / f"{index}.gguf", projector.typed_metadata() | keys, tensors + more)
        with pytest.raises((UnsupportedError, FormatError), match=cause):
            projector_in(open_gguf(path))


def test_plan_counts_the_encoder(seeing):
    def report(*options):
        return json.loads(run_cli("plan", seeing("gemma3"), "--ram", "8G", "--json", *options).stdout)

    with_it, without = report(), report("--no-mmproj")
    assert without["image_encoder"] is None
    size = with_it["image_encoder"]["bytes"]
    assert with_it["devices"][0]["work_bytes"] - without["devices"][0]["work_bytes"] >= size > 0
    assert "Images:" in run_cli("plan", seeing("gemma3"), "--ram", "8G").stdout
