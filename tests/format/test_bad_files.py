import itertools
import json
import os
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.format import open_gguf, refuse_impostor
from quantkit.format.report import report
from quantkit.format.scan import scan
from quantkit.format.summary import summarize
from tests.format.raw import (
    ARRAY,
    F32,
    STRING,
    U8,
    U32,
    Raw,
    counting,
    key,
    opening,
    pack,
    refusal,
    string,
    varied,
)

PAGE = "\r\n<!DOCTYPE html>\r\n<html><body>Sign in</body></html>"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 145000000\n"


def test_a_cut_at_any_byte_is_called_incomplete(saved):
    whole = varied()
    header_end = whole.index(string("f")) + 9 + 4 + 16 + 12
    for size in range(len(whole)):
        message = refusal(saved(whole[:size]))
        assert "incomplete" in message
        if size >= header_end:
            assert f"need {len(whole)} bytes, but it has {size}." in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PAGE, "web page"),
        ("<HTML>", "web page"),
        ("<title>502</title>", "web page"),
        (POINTER, "git lfs pull"),
    ],
    ids=["doctype", "capitals", "fragment", "pointer"],
)
def test_what_failed_downloads_leave(saved, text, cause, encoding):
    assert cause in refusal(saved(text.encode(encoding)))
    with pytest.raises(quantkit.Error, match=cause):
        refuse_impostor(saved(text.encode(encoding), "model.safetensors"))


def test_no_safetensors_header_length_looks_like_a_page(saved):
    for length in (b"<a", b"<!", b"<?", b" <p"):
        assert refuse_impostor(saved(length.ljust(8, b"\0") + b'{"w":')) is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"tjgg\3\0\0\0", "came before GGUF"),
        (b"PK\3\4" + bytes(40), "PyTorch checkpoint"),
        (struct.pack("<Q", 64) + b'{"w":', "safetensors"),
        (b"Entry not found", "starts with b'Entry not found'"),
        (bytes(4096), "not a GGUF file"),
        (opening(0, 0, version=0), "damaged"),
        (opening(0, 0, version=1), "version 1;"),
        (opening(0, 0, version=4), "version 4;"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_other_formats_are_named(saved, content, cause):
    assert cause in refusal(saved(content))


def test_big_endian(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.add_tensor("w", np.ones(8, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert "big-endian" in refusal(tmp_path / "m.gguf")


def test_paths_that_are_not_files(tmp_path):
    assert "Cannot read" in refusal(tmp_path / "absent.gguf")
    assert "Cannot read" in refusal(tmp_path / "nul\0.gguf")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.gguf")
        assert "not a regular file" in refusal(tmp_path / "pipe.gguf")


def _lies(count):
    length, one_key = struct.pack("<Q", count), opening(0, 1) + string("k")
    return {
        "tensors": opening(count, 0),
        "keys": opening(0, count),
        "key": opening(0, 1) + length,
        "string": one_key + struct.pack("<I", STRING) + length,
        "numbers": one_key + struct.pack("<II", ARRAY, F32) + length,
        "strings": one_key + struct.pack("<II", ARRAY, STRING) + length,
        "arrays": one_key + struct.pack("<II", ARRAY, ARRAY) + length,
        "first token": one_key + struct.pack("<IIQ", ARRAY, STRING, 2) + length,
        "last token": one_key + struct.pack("<IIQ", ARRAY, STRING, 1) + length,
        "tensor name": opening(1, 0) + length,
        "rank": opening(1, 0) + string("w") + struct.pack("<I", min(count, 2**32 - 1)),
        "dimensions": pack([Raw("w", [count, count], 0, b"")]),
        "dimensions beside a zero": pack([Raw("w", [count, 0, count], 0, b"")]),
    }


@pytest.mark.parametrize("count", [2**31, 2**63 - 8, 2**64 - 1])
@pytest.mark.parametrize("place", _lies(0))
def test_a_lying_length_is_refused_before_it_is_used(saved, place, count):
    path = saved(_lies(count)[place] + bytes(1 << 20))  # zeros would parse as empty strings and arrays
    tracemalloc.start()
    try:
        assert "the limit is" in refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 19
    finally:
        tracemalloc.stop()


def _nested(depth):
    return (ARRAY, [_nested(depth - 1)]) if depth > 1 else (U8, [])


DAMAGE = {
    "appears twice": pack(keys=[key("k", U32, 1)] * 2),
    "two tensors named 'w'": pack([counting("w", 8)] * 2),
    "unknown value type 13": pack(keys=[string("k") + struct.pack("<I", 13)]),
    "nested arrays": pack(keys=[key("k", ARRAY, _nested(9))]),
    "alignment is 0": pack(keys=[key("general.alignment", U32, 0)]),
    "alignment is 7": pack(keys=[key("general.alignment", U32, 7)]),
    "alignment is of type STRING": pack(keys=[key("general.alignment", STRING, "32")]),
    "not aligned to 32": pack([Raw("w", [1], 0, bytes(64), offset=4)]),
    "'a' and 'b' overlap": pack([counting("a", 16), Raw("b", [8], 0, bytes(32), offset=32)]),
    "multiple of 256 values": pack([Raw("w", [128, 2], 12, bytes(144))]),
    "incomplete": pack([Raw("w", [8], 0, bytes(32), offset=2**64 - 32)]),
    "split.count is not a count": pack(keys=[key("split.count", STRING, "3")]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(saved, cause):
    assert cause in refusal(saved(DAMAGE[cause]))


_WHOLE = varied()
_NUMBERS = itertools.count()
_EDGES = [0, 1, 8, 9, 36, 42, 43, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
_PATCHES = st.binary(min_size=1, max_size=2) | st.builds(
    lambda number, size: struct.pack("<Q", number)[:size], st.sampled_from(_EDGES), st.sampled_from([1, 4, 8])
)


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, len(_WHOLE) - 1), _PATCHES), min_size=1, max_size=3))
def test_a_mutated_file_is_refused_or_usable(tmp_path_factory, mutations):
    content = bytearray(_WHOLE)
    for start, patch in mutations:
        content[start : start + len(patch)] = patch
    path = tmp_path_factory.getbasetemp() / f"mutated{next(_NUMBERS)}.gguf"
    path.write_bytes(content)
    try:
        file = open_gguf(path)
    except quantkit.Error:
        refusal(path)
    else:
        with file:
            assert all(tensor.data.size == tensor.nbytes for tensor in file.tensors.values())
            assert list(file.typed_metadata()) == list(file.metadata)
            described = summarize(file, scan(file, lambda done, total: None))
            # Encoding fails on the lone surrogates that other programs refuse.
            json.dumps(described, allow_nan=False, ensure_ascii=False).encode()
            "".join(report(file, with_tensors=True)).encode()
    path.unlink()
