"""Importance files: their two formats, damage, and whether one suits a model."""

import struct

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantkit.errors import ArgumentError, Error, FormatError
from quantkit.quantizer.importance_files import read_importance, write_importance
from tests.tiny_models import write_llama

Q, EXPERTS = "blk.0.attn_q.weight", "blk.0.ffn_up_exps.weight"
SHAPES = {Q: (8, 2), EXPERTS: (3, 8, 2), "blk.0.attn_norm.weight": (2,), "token_embd.weight": (9, 2)}
TENSORS = {
    f"{Q}.in_sum2": [4, 8],
    f"{Q}.counts": [4],
    f"{Q}.stats": [np.nan],
    f"{EXPERTS}.in_sum2": [[6, 9], [0, 0], [5, 0]],
    f"{EXPERTS}.counts": [[3], [0], [1]],
}


def as_gguf(path, changes=(), chunk_count=7):
    writer = gguf.GGUFWriter(path, "")
    writer.add_array("imatrix.datasets", ["wiki"])
    writer.add_key_value("imatrix.chunk_count", chunk_count, gguf.GGUFValueType.get_type(chunk_count))
    for name, values in (TENSORS | dict(changes)).items():
        if values is not None:
            writer.add_tensor(name, values if isinstance(values, np.ndarray) else np.array(values, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def entry(name, calls, values, size=None):
    layout = f"<i{len(name)}sii{len(values)}f"
    return struct.pack(
        layout, len(name), name.encode(), calls, len(values) if size is None else size, *values
    )


def dat(*entries, count=None):
    return struct.pack("<i", count or len(entries)) + b"".join(entries)


TRAILER = struct.pack("<ii4s", 7, 4, b"wiki")
DAT = dat(entry(Q, 2, [2, 4]), entry(EXPERTS, 2, [4, 6, 2, 2, 10, 0])) + TRAILER


@pytest.mark.parametrize("form", ["gguf", "dat", "rewritten"])
def test_weights_worked_by_hand(tmp_path, caplog, form):
    path = as_gguf(tmp_path / "imatrix")
    if form == "dat":
        path.write_bytes(DAT)
    elif form == "rewritten":
        write_importance(tmp_path / "again", read_importance(path))
        path = tmp_path / "again"
    importance = read_importance(path)
    importance.check("m.gguf", SHAPES)
    assert importance.weights(Q, SHAPES[Q]).tolist() == [[1, 2]]
    assert importance.weights(EXPERTS, SHAPES[EXPERTS]).tolist() == [[2, 3], [1, 1], [5, 0]]
    assert importance.weights("token_embd.weight", (9, 2)) is None
    assert (importance.datasets, importance.chunk_count) == (("wiki",), 7)
    (warning,) = caplog.messages
    assert "never reached 1 expert(s) in 1 layer(s), such as expert 1 of blk.0." in warning


def test_the_oldest_files_have_no_trailer_or_calls(tmp_path):
    (tmp_path / "i.dat").write_bytes(dat(entry(Q, 0, [2, 4])))
    assert read_importance(tmp_path / "i.dat").weights(Q, (8, 2)).tolist() == [[2, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\1", "not an importance file"),
        (b"Some calibration text.", "not an importance file"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (DAT[:38], "8 bytes where 3 are left"),
        (dat(entry(Q, 1, [1], size=2**31 - 1)), "8,589,934,588 bytes where 4"),
        (dat(entry(Q, 1, [1], size=-1)), "empty"),
        (dat(entry(Q, 1, [1]), count=9), "4 bytes where 0"),
        (dat(entry(Q, 1, [1]), entry(EXPERTS, 1, [1]), count=1), "damaged"),
        (dat(entry(Q, 1, [1]), entry(Q, 1, [1])), "twice"),
        (dat(entry(Q, -1, [1])), "negative"),
        (dat(entry(Q, 1, [1, np.nan])), "NaN"),
        (DAT + b"more", "4 bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dat_file(tmp_path, content, cause):
    (tmp_path / "i.dat").write_bytes(content)
    with pytest.raises(FormatError, match=rf"i\.dat .*{cause}"):
        read_importance(tmp_path / "i.dat")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{Q}.counts": None}, "lacks blk.0.attn_q.weight.counts"),
        ({f"{Q}.in_sum2": None}, "lacks blk.0.attn_q.weight.in_sum2"),
        ({f"{Q}.counts": [1, 1, 1]}, "3 counts for 2 values"),
        ({f"{Q}.counts": []}, "has 0 F32"),
        ({f"{Q}.counts": [np.inf]}, "infinite"),
        ({f"{Q}.in_sum2": [1, -1]}, "negative"),
        ({f"{Q}.in_sum2": np.ones(2, "f2")}, "has 2 F16"),
    ],
)
def test_a_bad_gguf_file(tmp_path, changes, cause):
    with pytest.raises(FormatError, match=rf"i\.gguf .*{cause}"):
        read_importance(as_gguf(tmp_path / "i.gguf", changes))


def test_a_model_or_bad_metadata(tmp_path):
    with pytest.raises(FormatError, match="is a model, not an importance file"):
        read_importance(write_llama(tmp_path / "m.gguf", layers=0))
    with pytest.raises(FormatError, match="chunk_count is not a count"):
        read_importance(as_gguf(tmp_path / "i.gguf", chunk_count="many"))


@given(data=st.data(), is_gguf=st.booleans())
def test_any_changed_byte_is_refused_or_gives_usable_weights(tmp_path_factory, data, is_gguf):
    path = tmp_path_factory.mktemp("damaged") / "imatrix"
    content = bytearray(as_gguf(path).read_bytes() if is_gguf else DAT)
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content)
    try:
        importance = read_importance(path)
        importance.check("m.gguf", SHAPES)
    except Error:
        return
    for name in importance.entries:
        weights = importance.weights(name, SHAPES[name])
        assert np.isfinite(weights).all()
        assert (weights >= 0).all()


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (SHAPES | {Q: (8, 4)}, "1 x 2 values for blk.0.attn_q.weight, which needs 1 x 4"),
        (SHAPES | {EXPERTS: (2, 8, 3)}, "3 x 2 values .* needs 2 x 3"),
        (SHAPES | {"blk.1.attn_q.weight": (8, 2)}, "nothing for blk.1."),
        ({Q: (8, 2)}, "ffn_up_exps.weight, which the model lacks"),
    ],
)
def test_another_models_file(tmp_path, shapes, cause):
    with pytest.raises(
        ArgumentError, match=rf"i\.gguf was measured on another model than m\.gguf: .*{cause}"
    ):
        read_importance(as_gguf(tmp_path / "i.gguf")).check("m.gguf", shapes)


def test_another_conversion_of_the_same_model_only_warns(tmp_path, caplog):
    extras = [
        f"{name}.weight.{part}" for name in ("output", "blk.0.attn_kv_b") for part in ("in_sum2", "counts")
    ]
    importance = read_importance(as_gguf(tmp_path / "i.gguf", {name: [1] for name in extras}))
    others = ["blk.0.attn_k_b.weight", "blk.1.attn_q.weight", "blk.1.nextn.eh_proj.weight"]
    importance.check("m.gguf", SHAPES | dict.fromkeys(others, (8, 2)))
    assert "lacks 1 tensor(s), such as blk.0.attn_k_b.weight" in caplog.text
