import errno
from functools import partial

import gguf
import numpy as np
import pytest

from quantkit.errors import ArgumentError, StorageError
from quantkit.format import TensorSource, open_gguf, write_gguf
from quantkit.format.tensor import pieces
from quantkit.reference.types import type_named
from tests.format.raw import ARRAY, STRING, U8, blocks, counting, floats, key, pack, varied
from tests.tiny_models import write_llama

V = gguf.GGUFValueType


def rewritten(path):
    target = path.with_name("copy.gguf")
    with open_gguf(path) as file:
        sources = [
            TensorSource(t.name, t.ggml_type, t.shape, partial(pieces, t)) for t in file.tensors.values()
        ]
        write_gguf(target, file.typed_metadata(), sources)
    return target


def ones(name="w", shape=(4,), count=4):
    return TensorSource(name, type_named("F32"), shape, lambda: [np.ones(count, np.float32)])


@pytest.mark.parametrize(
    "content",
    [
        varied(),
        pack(),
        pack(
            [
                counting("a", 1, 4, 256),
                counting("b", 2, 1, 3, 1, 2),
                floats("scalar", 1),
                counting("none", 0, 4),
            ]
        ),
        pack([counting(b"\xff", 1)], [key("empty", ARRAY, (U8, [])), key(b"\xfe", STRING, b"\xe2\x96")]),
    ],
    ids=["varied", "nothing", "shapes", "stray-bytes"],
)
def test_rewriting_gives_the_same_bytes(saved, content):
    assert rewritten(saved(content)).read_bytes() == content


def test_rewriting_gives_the_gguf_packages_bytes(tmp_path):
    path = write_llama(tmp_path / "m.gguf", types="Q5_K")
    assert rewritten(path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("alignment", [16, 64])
def test_a_file_is_padded_to_the_alignment_it_declares(saved, alignment):
    tensors = [counting("a", 3), blocks("b", "Q8_0", 1, 32), counting("c", 5)]
    for length in range(0, 64, 7):
        content = pack(tensors, [key("pad", STRING, "x" * length)], alignment=alignment)
        copy = rewritten(saved(content))
        assert copy.read_bytes() == content
        assert [t.data.tobytes() for t in gguf.GGUFReader(copy).tensors] == [t.data for t in tensors]


def test_item_types_are_inferred_and_chunks_may_be_strided(tmp_path):
    arrays = {"i": [1, 2], "s": ["a"], "b": b"\1", "n": np.array([0.5], np.float64)}
    matrix, seen = np.arange(6, dtype=np.float32).reshape(2, 3).T, []
    write_gguf(
        tmp_path / "m.gguf",
        {name: gguf.GGUFValue(items, V.ARRAY) for name, items in arrays.items()},
        [TensorSource("w", type_named("F32"), (3, 2), lambda: [matrix[:1], matrix[1:]])],
        lambda done, total: seen.append((done, total)),
    )
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    assert [reader.fields[name].types[1] for name in arrays] == [V.INT32, V.STRING, V.UINT8, V.FLOAT64]
    np.testing.assert_array_equal(reader.tensors[0].data, matrix)
    assert seen == [(8, 24), (24, 24)]


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"k": gguf.GGUFValue(256, V.UINT8)}, [], "'k' does not fit"),
        ({"k": gguf.GGUFValue(1e39, V.FLOAT32)}, [], "'k' does not fit"),
        ({"k": gguf.GGUFValue(3, V.STRING)}, [], "'k' does not fit"),
        ({"k": gguf.GGUFValue("false", V.BOOL)}, [], "'k' does not fit"),
        ({"k": gguf.GGUFValue("abc", V.ARRAY, V.STRING)}, [], "'k' does not fit"),
        ({"k": gguf.GGUFValue([], V.ARRAY)}, [], "needs a sub_type"),
        ({"general.alignment": gguf.GGUFValue(7, V.UINT32)}, [], "alignment is 7"),
        ({}, [ones(), ones()], "two tensors"),
        ({}, [ones(shape=(1,) * 9, count=1)], "at most 8 dimensions"),
        ({}, [ones(count=3)], "given 12 bytes"),
        ({}, [ones(count=5)], "given 20 bytes"),
    ],
)
def test_what_cannot_be_stored_is_refused(tmp_path, metadata, tensors, cause):
    with pytest.raises(ArgumentError, match=cause):
        write_gguf(tmp_path / "m.gguf", metadata, tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left"), StorageError, "No space"),
        (KeyboardInterrupt(), KeyboardInterrupt, None),
    ],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(saved, failure, raised, cause):
    def chunks():
        yield np.ones(2, np.float32)
        raise failure

    path = saved(b"old")
    with pytest.raises(raised, match=cause):
        write_gguf(path, {}, [TensorSource("w", type_named("F32"), (4,), chunks)])
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"
