import os
import sys

import gguf
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from quantkit.errors import ArgumentError, FormatError
from quantkit.format import open_gguf
from quantkit.format.tensor import PIECE_VALUES, pieces
from quantkit.reference.decode import decode
from quantkit.reference.types import ALL_TYPES
from tests.format.raw import ARRAY, STRING, U8, U32, Raw, blocks, counting, key, pack, varied
from tests.tiny_models import write_llama

V = gguf.GGUFValueType


def test_agrees_with_the_gguf_package_on_a_file_that_it_wrote(tmp_path):
    extremes = {
        V.UINT8: 255,
        V.INT8: -128,
        V.UINT16: 65535,
        V.INT16: -32768,
        V.UINT32: 2**32 - 1,
        V.INT32: -(2**31),
        V.UINT64: 2**64 - 1,
        V.INT64: -(2**63),
        V.FLOAT32: 0.1,
        V.FLOAT64: 0.1,
        V.BOOL: True,
        V.STRING: "naïve 猫\0🙂",
    }
    metadata = {f"one.{kind.name}": gguf.GGUFValue(item, kind) for kind, item in extremes.items()}
    metadata |= {f"two.{k.name}": gguf.GGUFValue([item] * 2, V.ARRAY, k) for k, item in extremes.items()}
    path = write_llama(tmp_path / "m.gguf", types={"*ffn*": "Q4_K", "*attn*": "BF16"}, metadata=metadata)
    ours, theirs = open_gguf(path), gguf.GGUFReader(path)

    fields = {name: field for name, field in theirs.fields.items() if not name.startswith("GGUF.")}
    assert list(ours.metadata.items()) == [(name, field.contents()) for name, field in fields.items()]
    for name, typed in ours.typed_metadata().items():
        assert [kind for kind in (typed.type, typed.sub_type) if kind is not None] == fields[name].types
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for want in theirs.tensors:
        got = ours.tensors[want.name]
        assert (got.type, got.shape) == (want.tensor_type.name, tuple(want.shape[::-1]))
        assert got.data.tobytes() == want.data.tobytes()


@pytest.mark.parametrize("ggml_type", ALL_TYPES, ids=lambda t: t.name)
def test_every_type_is_sized_by_its_blocks(saved, ggml_type):
    stored = blocks("w", ggml_type.name, 5, 512)
    tensor = open_gguf(saved(pack([stored, counting("after", 8)]))).tensors["w"]
    assert (tensor.type, tensor.shape, tensor.data.shape[0]) == (ggml_type.name, (5, 512), 5)
    assert tensor.data.tobytes() == stored.data


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 1, 8, 16, 24, 64, 4096])
def test_any_alignment_with_any_header_length(saved, version, alignment):
    tensors = [counting("a", 3), blocks("b", "Q8_0", 1, 32), counting("c", 2, 5)]
    for length in range(65):
        content = pack(tensors, [key("pad", STRING, "x" * length)], version=version, alignment=alignment)
        with open_gguf(saved(content)) as file:
            assert [t.data.tobytes() for t in file.tensors.values()] == [t.data for t in tensors]


@pytest.mark.parametrize(
    "dims", [[256, 4, 1], [1, 4], [4, 1, 1, 1], [2, 2, 1, 3, 2], [1], [], [4, 0], [0, 4]]
)
def test_rank_and_shape_are_kept(saved, dims):
    size = int(np.prod(dims))
    tensor = open_gguf(saved(pack([Raw("w", dims, 0, bytes(4 * size))]))).tensors["w"]
    assert (tensor.shape, tensor.size, tensor.data.size) == (tuple(dims[::-1]), size, 4 * size)


def test_data_may_be_in_another_order_than_the_entries(saved):
    first, second = counting("first", 8), Raw("second", [8], 0, b"\1" * 32, offset=0)
    first.offset = 32
    tensors = open_gguf(saved(pack([first, second]))).tensors
    assert (tensors["first"].data.tobytes(), tensors["second"].data.tobytes()) == (second.data, first.data)


def test_the_last_tensor_needs_no_padding(saved):
    tensor = open_gguf(saved(pack([counting("w", 3)])[:-20])).tensors["w"]
    assert tensor.data.view("<f4").tolist() == [0, 1, 2]


def test_nested_and_empty_arrays_and_stray_bytes(saved):
    assert open_gguf(saved(varied())).metadata["nested"] == [[1, 2], ["x"]]
    keys = [key("empty", ARRAY, (U8, [])), key("tokens", ARRAY, (STRING, [b"\xe2\x96"]))]
    metadata = open_gguf(saved(pack(keys=keys))).metadata
    assert metadata["empty"] == []
    assert metadata["tokens"][0].encode("utf-8", "surrogateescape") == b"\xe2\x96"


def test_get_checks_the_kind_of_a_value(saved):
    file = open_gguf(saved(pack(keys=[key("n", U32, 7)])))
    assert (file.get("n", int), repr(file.get("n", float)), file.get("absent", int, None)) == (7, "7.0", None)
    with pytest.raises(FormatError, match="n should be a string, but is 7"):
        file.get("n", str)
    with pytest.raises(FormatError, match="lacks the metadata key absent"):
        file.get("absent", int)


def test_data_is_read_only_and_outlives_the_file(saved):
    with open_gguf(saved(varied())) as file:
        data = file.tensors["f"].data
        file.tensors["f"].release()
    assert not data.flags.writeable
    assert data.view("<f4").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert file.metadata["tokens"] == ["a", "", "猫"]
    with pytest.raises(ArgumentError, match="closed"):
        _ = file.tensors["f"].data


def test_one_long_row_is_read_in_pieces(saved):
    stored = blocks("w", "Q6_K", 1, 2 * PIECE_VALUES + 256)
    parts = list(pieces(open_gguf(saved(pack([stored]))).tensors["w"]))
    assert len(parts) == 3
    assert b"".join(parts) == stored.data


@pytest.mark.skipif(sys.platform == "win32", reason="seeking past the end does not make a sparse file")
def test_a_tensor_beyond_int32(saved):
    nbytes = 7168 * 2048 * 256 // 32 * 34
    last_rows, after = blocks("rows", "Q8_0", 2, 7168), counting("after", 8)
    entries = [Raw("experts", [7168, 2048, 256], 8, b""), Raw("after", [8], 0, b"", offset=nbytes)]
    path = saved(pack(entries))
    with path.open("r+b") as file:
        file.seek(nbytes - len(last_rows.data), os.SEEK_END)
        file.write(last_rows.data + after.data)

    tensors = open_gguf(path).tensors
    experts = tensors["experts"]
    assert (experts.size, experts.nbytes) == (3_758_096_384, 3_992_977_408)
    want = gguf.dequantize(
        np.frombuffer(last_rows.data, np.uint8).reshape(2, -1), gguf.GGMLQuantizationType.Q8_0
    )
    np.testing.assert_array_equal(decode(experts.data[-1, -2:], experts.ggml_type), want)
    assert tensors["after"].data.tobytes() == after.data


@given(st.lists(st.binary(max_size=12), max_size=8))
@example([])
@example([b"", b"\0" * 7, b"x" * 256, b""])
@example([b"\xe7\x8c", b"\xab"])  # one character, cut in two
@example([b"a", bytes(range(8)), b"b" + bytes(range(4)), bytes(range(4, 8))])
def test_strings_of_an_array_are_each_decoded_alone(tmp_path_factory, items):
    path = tmp_path_factory.mktemp("strings") / "m.gguf"
    path.write_bytes(pack(keys=[key("tokens", ARRAY, (STRING, items))]))
    with open_gguf(path) as file:
        assert file.metadata["tokens"] == [item.decode("utf-8", "surrogateescape") for item in items]
