import sys

import gguf
import numpy as np
import pytest

from quantkit.format import open_gguf
from tests.format.raw import STRING, counting, key, pack, refusal, split_keys
from tests.tiny_models import write_llama


def contents(file):
    return [(t.name, t.type, t.shape, t.data.tobytes()) for t in file.tensors.values()]


@pytest.fixture
def shards(saved):
    first = [key("general.architecture", STRING, "llama")]
    return [
        saved(
            pack([counting(f"w{index}", index + 1)], split_keys(index, 3, 3) + ([] if index else first)),
            f"my [v1] model-{index + 1:05}-of-00003.gguf",
        )
        for index in range(3)
    ]


def test_any_shard_or_their_folder_opens_the_whole_model(shards, saved):
    saved(b"\0\5\26\7", f"._{shards[0].name}")
    for path in [*shards, shards[0].parent]:
        file = open_gguf(path)
        assert (file.architecture, file.shards) == ("llama", tuple(shards))
        assert [t.data.view("<f4").tolist() for t in file.tensors.values()] == [[0], [0, 1], [0, 1, 2]]


def test_names_in_another_letter_case(shards):
    shouting = shards[1].rename(shards[1].with_name(shards[1].name.upper()))
    for path in (shards[0], shouting, shouting.parent):
        assert list(open_gguf(path).tensors) == ["w0", "w1", "w2"]


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_shards_that_are_links_as_in_the_hub_cache(shards):
    for index, shard in enumerate(shards):
        shard.symlink_to(shard.rename(shard.with_name(f"blob{index}")))
    assert list(open_gguf(shards[2]).tensors) == ["w0", "w1", "w2"]


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_shard_is_named(shards, lost):
    missing = shards.pop(lost)
    missing.unlink()
    for path in [*shards, missing.parent]:
        assert f"missing: {missing.name}" in refusal(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pack([counting("w1", 8)], split_keys(1, 3, 3))[:-1], "00002-of-00003.gguf is incomplete"),
        (b"<html>", "00002-of-00003.gguf is a web page"),
        (pack([counting("w1", 8)], split_keys(2, 3, 3)), "split.no is 2, but should be 1"),
        (pack([counting("w1", 8)], split_keys(1, 4, 3)), "split.count is 4, but should be 3"),
        (pack([counting("w1", 8)]), "split.no is missing"),
        (pack([], split_keys(1, 3, 3)), "split.tensors.count is 3, but should be 2"),
        (pack([counting("w0", 8)], split_keys(1, 3, 3)), "two tensors named 'w0'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_bad_shard_is_found_from_a_good_one(shards, content, cause):
    shards[1].write_bytes(content)
    assert cause in refusal(shards[0])


def test_a_renamed_shard_is_not_taken_for_a_model(shards):
    assert "one of 3 shards" in refusal(shards[0].rename(shards[0].with_name("model.gguf")))


def test_a_folder_must_hold_one_model(tmp_path, saved):
    assert "no .gguf file" in refusal(tmp_path)
    saved(pack([counting("w", 1)]), "a.GGUF")
    assert list(open_gguf(tmp_path).tensors) == ["w"]
    saved(pack(), "b.gguf")
    assert "2 GGUF models (a.GGUF, b.gguf)" in refusal(tmp_path)


def test_shards_from_the_gguf_package(tmp_path):
    arrays = {f"w{index}": np.full((2, 3), index, np.float32) for index in range(5)}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2, small_first_shard=True)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert contents(open_gguf(tmp_path)) == [(name, "F32", (2, 3), a.tobytes()) for name, a in arrays.items()]


@pytest.mark.parametrize("options", [[], ["--no-tensor-first-split"]], ids=["plain", "bare-first"])
def test_shards_split_and_merged_by_llama_cpp(llama_cpp, tmp_path, options):
    whole = open_gguf(write_llama(tmp_path / "whole.gguf", types="Q4_K"))
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, *options, whole.path, tmp_path / "part")
    paths = sorted(tmp_path.glob("part-*"))
    llama_cpp.run("llama-gguf-split", "--merge", paths[0], tmp_path / "merged.gguf")
    assert len(paths) == 3 + len(options)
    for path in [*paths, tmp_path / "merged.gguf"]:
        file = open_gguf(path)
        assert contents(file) == contents(whole)
        assert {k: v for k, v in file.metadata.items() if not k.startswith("split.")} == dict(whole.metadata)
