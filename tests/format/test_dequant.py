import os
import shutil
import tracemalloc
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file

import quantkit
from quantkit.format import open_gguf
from quantkit.format.tensor import PIECE_VALUES
from quantkit.reference.decode import decode
from quantkit.reference.types import ALL_TYPES
from tests.commands import run_cli
from tests.format.raw import STRING, U32, Raw, blocks, counting, floats, key, pack, split_keys
from tests.tiny_models import write_llama

MODEL = pack(
    [blocks("blk.0.up", "Q4_K", 3, 512), counting("blk.0.norm", 5), blocks("head[1]", "Q8_0", 2, 96)]
)


def dequant(model, output, *flags):
    """On the reference backend, which compiles nothing, unless the flags name another."""
    backend = () if "--backend" in flags else ("--backend", "reference")
    return run_cli("dequant", model, "-o", output, *backend, *flags)


def written(model, name, *flags):
    result = dequant(model, model.with_name(name), *flags)
    assert result.exit_code == 0, result.stderr
    return model.with_name(name)


def refused(model, name, *flags):
    """The one-line message, having checked that the folder is as it was."""
    before = {path: path.read_bytes() for path in model.parent.iterdir() if path.is_file()}
    result = dequant(model, model.parent / name, *flags)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert {path: path.read_bytes() for path in model.parent.iterdir() if path.is_file()} == before
    return result.stderr.replace(str(model.parent), "")


def values_by_gguf(path):
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], strict=True, err_msg=name)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_values_are_the_gguf_packages(saved, backend):
    model = saved(MODEL)
    flags = ("--backend", backend, "--device", "cpu", "--verify")
    want = values_by_gguf(model)
    assert_same(load_file(written(model, "out.safetensors", *flags)), want)
    assert_same(values_by_gguf(written(model, "out.gguf", *flags)), want)
    for name, array in want.items():
        np.testing.assert_array_equal(
            np.load(written(model, "o.npy", "--tensor", name, *flags)), array, strict=True
        )


def test_every_type(saved):
    model = saved(pack([blocks(t.name, t.name, 3, 3 * t.block_size) for t in ALL_TYPES]))
    want = {name: decode(t.data, t.ggml_type) for name, t in open_gguf(model).tensors.items()}
    assert_same(load_file(written(model, "out.safetensors")), want)


def test_16_bit_types_round_to_nearest_even_and_keep_nan_and_infinity(saved):
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    edges = [-0.0, 1e-7, 1e-40, 65519.99, np.inf, -np.inf]
    values = np.float32([*ties, *edges, *np.random.default_rng(0).standard_normal(999)])
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], "<u4")
    model = saved(pack([floats("w", values), Raw("nans", [3], 0, nans.tobytes())]))

    halves = load_file(written(model, "half.safetensors", "--dtype", "F16", "--verify"))
    assert_same(halves, {"w": values.astype(np.float16), "nans": np.full(3, np.nan, np.float16)})

    brains = dict(
        safetensors.deserialize(written(model, "brain.safetensors", "--dtype", "bf16").read_bytes())
    )
    assert (brains["w"]["dtype"], brains["w"]["shape"]) == ("BF16", [len(values)])
    assert brains["w"]["data"] == gguf.quantize(values, gguf.GGMLQuantizationType.BF16).tobytes()
    assert (np.frombuffer(brains["nans"]["data"], "<u2") & 0x7FFF > 0x7F80).all()


@pytest.mark.parametrize(
    ("tensor", "dtype", "remedy"),
    [
        (floats("big", [1, -65520]), "f16", "--dtype f32 or bf16."),
        (floats("big", [np.nan, np.inf, 1e5]), "f16", "--dtype f32 or bf16."),
        (Raw("big", [32], 8, np.float16(1000).tobytes() + b"\x7f" * 32), "f16", "--dtype f32 or bf16."),
        (floats("big", [np.finfo(np.float32).max]), "bf16", "--dtype f32."),
        (Raw("big", [1], 28, np.float64(1e300).tobytes()), "f32", "Leave it out"),
    ],
)
def test_a_finite_value_never_becomes_infinite(saved, tensor, dtype, remedy):
    saved(b"old", "out.safetensors")
    message = refused(saved(pack([counting("fine", 4), tensor])), "out.safetensors", "--dtype", dtype)
    assert "tensor 'big'" in message
    assert remedy in message


@pytest.mark.parametrize(("dtype", "exact"), [("f32", 2**24), ("f16", 2048), ("bf16", 256)])
def test_integers_that_are_rounded_get_a_warning(saved, dtype, exact):
    tensors = [Raw(name, [1], 26, np.int32(n).tobytes()) for name, n in [("fits", exact), ("ids", exact + 1)]]
    model = saved(pack(tensors))
    result = dequant(model, model.with_name("out.safetensors"), "--dtype", dtype)
    assert result.stderr == f"Warning: Tensor 'ids' has integers that {dtype.upper()} can only round.\n"


@pytest.mark.parametrize("shape", [(2, 3, 1, 2, 4), (1, 4, 256), (4, 1), (), (0, 4), (4, 0)])
def test_rank_and_shape_survive(saved, shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    model = saved(pack([floats("w", array)], [key("general.architecture", STRING, "wan")]))
    assert_same(load_file(written(model, "out.safetensors")), {"w": array})
    assert_same({"w": np.load(written(model, "out.npy", "--dtype", "f16"))}, {"w": array.astype(np.float16)})
    assert written(model, "out.gguf").read_bytes() == model.read_bytes()


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["blk.*"], ["blk.0.up", "blk.0.norm"]),
        (["head[1]", "*.up", "blk.[0-3].u?"], ["blk.0.up", "head[1]"]),
    ],
)
def test_globs_select_each_tensor_once(saved, patterns, names):
    output = written(saved(MODEL), "out.gguf", *(f"--tensor={pattern}" for pattern in patterns))
    assert list(open_gguf(output).tensors) == names


def test_an_odd_path_and_a_suffix_in_capitals(saved):
    model = saved(MODEL, "Mes modèles 模型.GGUF")
    assert len(load_file(written(model, "résultat 结果.SafeTensors"))) == 3
    assert len(open_gguf(written(model, "résultat 结果.GGUF")).tensors) == 3
    assert np.load(written(model, "résultat 结果.NPY", "--tensor", "*norm")).tolist() == [0, 1, 2, 3, 4]
    assert len(list(model.parent.iterdir())) == 4


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(quantkit, "dequantize", lambda *args, **options: pytest.fail("work began"))


@pytest.mark.usefixtures("no_decoding")
@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (MODEL, ["out.bin"], "End it in .safetensors, .npy or .gguf"),
        (MODEL, ["out.npy"], "holds one tensor, but 3"),
        (MODEL, ["out.npy", "--tensor", "*norm", "--dtype", "bf16"], "npy has no bf16"),
        (MODEL, ["absent/out.gguf"], "no folder"),
        (MODEL, ["model.gguf"], "a file being read"),
        (
            MODEL,
            ["o.gguf", "--tensor", "blk.*", "--tensor", "blk.0.nrom"],
            "'blk.0.nrom' (nearest: 'blk.0.norm')",
        ),
        (MODEL[:-100], ["out.gguf"], "incomplete"),
        (pack(), ["out.npy"], "has no tensors"),
        (pack([counting("w", 8), Raw("odd", [32], 36, bytes(32))]), ["out.gguf"], "BitNet I2_S"),
        (pack([counting("w", 8), Raw("odd", [32], 156, bytes(32))]), ["out.safetensors"], "type id 156"),
        (pack([Raw("w", [128, 16], 42, bytes(544))]), ["out.npy"], "128 weights in 34 bytes"),
        (pack([counting("__metadata__", 1)]), ["out.safetensors"], "does not allow the tensor name"),
        (pack([counting(b"\xff", 1)]), ["out.safetensors"], "does not allow the tensor name"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals_come_before_any_work(saved, content, arguments, cause):
    assert cause in refused(saved(content, "model.gguf"), *arguments)


@pytest.mark.usefixtures("no_decoding")
def test_a_folder_or_a_full_disk_is_refused(saved, tmp_path, monkeypatch):
    (tmp_path / "folder.gguf").mkdir()
    assert "is a folder" in refused(saved(MODEL), "folder.gguf")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=1 << 30, free=2048))
    assert "needs 6.8 KiB, and its disk has 2.0 KiB free" in refused(saved(MODEL), "out.gguf")


def test_known_tensors_can_be_taken_from_beside_unknown_ones(saved):
    model = saved(pack([Raw("odd", [32], 156, bytes(32)), counting("w", 3)]))
    assert np.load(written(model, "out.npy", "--tensor", "w")).tolist() == [0, 1, 2]


def test_shards_become_one_file_and_none_is_overwritten(saved):
    first = saved(pack([counting("a", 1)], split_keys(0, 2, 2)), "m-00001-of-00002.gguf")
    second = saved(pack([counting("b", 2)], split_keys(1, 2, 2)), "m-00002-of-00002.gguf")
    assert written(second, "out.gguf").read_bytes() == pack([counting("a", 1), counting("b", 2)])
    os.link(second, second.with_name("alias.gguf"))
    for name in (second.name, "alias.gguf"):
        assert "a file being read" in refused(first, name)


@pytest.mark.parametrize(
    "error", [lambda value: np.nextafter(value, np.float32(np.inf)), lambda value: np.nan]
)
def test_verify_catches_one_wrong_value_in_the_last_piece(saved, monkeypatch, error):
    honest = quantkit.dequantize

    def faulty(data, type_name, **where):
        values = honest(data, type_name, **where)
        if values.size < PIECE_VALUES:
            values[-1, -1] = error(values[-1, -1])
        return values

    monkeypatch.setattr(quantkit, "dequantize", faulty)
    model = saved(pack([blocks("w", "Q8_0", 1, PIECE_VALUES + 32)]))
    assert "Q8_0 tensor 'w' failed verification" in refused(model, "out.npy", "--verify")


@pytest.mark.parametrize("name", ["out.safetensors", "out.npy", "out.gguf"])
def test_memory_does_not_grow_with_a_tensor(saved, name):
    peaks = []
    for count in (2, 16):
        model = saved(pack([blocks("w", "Q8_0", 1, count * PIECE_VALUES)]))
        tracemalloc.start()
        try:
            output = written(model, name, "--verify")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert output.stat().st_size > 4 * 16 * PIECE_VALUES
    assert peaks[1] < peaks[0] + PIECE_VALUES
    output.unlink()


def test_gguf_keeps_the_metadata_and_states_the_new_file_type(tmp_path):
    extra = {"general.file_type": 15, "general.alignment": 64}
    model = write_llama(tmp_path / "m.gguf", types="Q4_K", metadata=extra)
    want = open_gguf(model).typed_metadata()
    for dtype, file_type in [("f32", 0), ("f16", 1), ("bf16", 32)]:
        want["general.file_type"] = gguf.GGUFValue(file_type, U32)
        got = open_gguf(written(model, f"{dtype}.gguf", "--dtype", dtype)).typed_metadata()
        assert list(got.items()) == list(want.items())


@pytest.mark.parametrize("is_mixed", [False, True])
def test_gguf_keeps_the_types_that_llama_cpp_needs(saved, is_mixed):
    ids = Raw("ids", [1, 2], 26, np.int32([2**24 + 1, -1]).tobytes())
    tensors = [
        counting("matrix", 2, 4),
        counting("vector", 4),
        counting("blk.0.ssm_conv1d.weight", 2, 4),
        ids,
    ]
    model = saved(pack(tensors + [blocks("q", "Q8_0", 2, 32)] * is_mixed))
    result = dequant(model, model.with_name("out.gguf"), "--dtype", "f16")
    got = open_gguf(model.with_name("out.gguf")).tensors
    want = ["F32", "F32", "F32", "I32", "F16"] if is_mixed else ["F16", "F32", "F32", "I32"]
    assert [tensor.type for tensor in got.values()] == want
    assert got["ids"].data.tobytes() == ids.data
    assert f"{len(want) - 1} of {len(want)} tensors are stored as F32 or I32" in result.stderr


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_llama_cpp_runs_the_gguf_as_it_runs_its_own_conversion(llama_cpp, tmp_path, dtype):
    model = write_llama(tmp_path / "m.gguf", types={"*ffn*": "Q4_K", "*": "Q6_K"}, biases=True)
    theirs = llama_cpp.quantize(model, tmp_path / "theirs.gguf", dtype.upper(), "--allow-requantize")
    ours = written(model, "ours.gguf", "--dtype", dtype)
    assert_same(values_by_gguf(ours), values_by_gguf(theirs))
    np.testing.assert_array_equal(llama_cpp.logits(ours, range(8)), llama_cpp.logits(theirs, range(8)))
