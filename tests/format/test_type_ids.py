import numpy as np
import pytest

from quantkit.errors import UnsupportedError
from quantkit.format import open_gguf
from quantkit.reference.decode import decode
from tests.format.raw import Raw, counting, pack, refusal, split_keys

GGML, FORK, EITHER = "Q2_0", "Q2_0_G128 (id 42)", "ambiguous (id 42)"


def ggml_42(name, rows=16, columns=128):
    block = b"\x00\x38" + b"\xe4" * 16  # a scale of 0.5, and the codes 0, 1, 2, 3 over and over
    return Raw(name, [columns, rows], 42, block * (rows * columns // 64))


def fork_42(name, rows=16):
    return Raw(name, [128, rows], 42, (b"\x00\x38" + b"\xe4" * 32) * rows)


def test_id_42_in_ggmls_layout_is_decoded(saved):
    tensor = open_gguf(saved(pack([ggml_42("w")]))).tensors["w"]
    assert tensor.nbytes == 576
    np.testing.assert_array_equal(decode(tensor.data, tensor.ggml_type), np.tile([-0.5, 0, 0.5, 1], (16, 32)))


@pytest.mark.parametrize(
    ("tensors", "alignment", "want"),
    [
        pytest.param([ggml_42("w"), counting("f", 8)], 32, [GGML, "F32"], id="ggml-by-offset"),
        pytest.param([fork_42("w"), counting("f", 8)], 32, [FORK, "F32"], id="fork-by-offset"),
        pytest.param([counting("f", 8), ggml_42("w")], 32, ["F32", GGML], id="ggml-by-file-size"),
        pytest.param([counting("f", 8), fork_42("w")], 32, ["F32", FORK], id="fork-by-file-size"),
        pytest.param([ggml_42("w")], 64, [EITHER], id="ggml-hidden-by-padding"),
        pytest.param([fork_42("w")], 64, [EITHER], id="fork-hidden-by-padding"),
        pytest.param([ggml_42("w", 1, 192)], 64, [GGML], id="rows-that-only-ggml-divides"),
        pytest.param([ggml_42("small", 1), ggml_42("w")], 32, [GGML, GGML], id="ggml-by-a-neighbour"),
        pytest.param([fork_42("small", 1), fork_42("w")], 32, [FORK, FORK], id="fork-by-a-neighbour"),
        pytest.param([fork_42("a"), ggml_42("b"), fork_42("c", 1)], 32, [FORK, GGML, EITHER], id="mixed"),
        pytest.param([ggml_42("a"), fork_42("b"), counting("f", 8)], 32, [GGML, FORK, "F32"], id="both"),
    ],
)
def test_id_42s_layout_follows_from_the_room_it_takes(saved, tensors, alignment, want):
    file = open_gguf(saved(pack(tensors, alignment=alignment)))
    assert [tensor.type for tensor in file.tensors.values()] == want


@pytest.mark.parametrize(
    ("alignment", "cause"), [(32, "128 weights in 34 bytes"), (64, "both of its layouts")]
)
def test_id_42_is_never_decoded_as_the_other_layout(saved, alignment, cause):
    tensor = open_gguf(saved(pack([fork_42("w")], alignment=alignment))).tensors["w"]
    with pytest.raises(UnsupportedError, match=cause):
        _ = tensor.ggml_type


def test_id_42_cut_to_the_size_of_the_smaller_layout_is_incomplete(saved):
    assert "incomplete" in refusal(saved(pack([ggml_42("a"), ggml_42("b")])[:-32]))


def test_id_42_is_settled_across_shards(saved):
    saved(pack([fork_42("small", 1)], split_keys(0, 2, 2)), "m-00001-of-00002.gguf")
    path = saved(pack([fork_42("w")], split_keys(1, 2, 2)), "m-00002-of-00002.gguf")
    assert open_gguf(path).tensors["small"].type == FORK


@pytest.mark.parametrize(
    ("type_id", "listed", "reason"),
    [
        (4, "Q4_2 (retired", "retired.*as Q4_0"),
        (5, "Q4_3 (retired", "retired.*as Q4_1"),
        (31, "Q4_0_4_4 (retired", "retired.*as Q4_0"),
        (32, "Q4_0_4_8 (retired", "retired.*as Q4_0"),
        (33, "Q4_0_8_8 (retired", "retired.*as Q4_0"),
        (36, "retired id 36", "retired.*probably BitNet I2_S"),
        (37, "IQ4_NL_4_8 (retired", "retired.*as IQ4_NL"),
        (38, "IQ4_NL_8_8 (retired", "retired.*as IQ4_NL"),
        (156, "unknown (id 156)", "unknown type id 156.*ik_llama.cpp"),
        (2**32 - 1, "unknown (id 4294967295)", "unknown type id 4294967295"),
    ],
)
def test_unreadable_ids_are_named_and_leave_the_rest_readable(saved, type_id, listed, reason):
    known = counting("known", 8)
    tensors = open_gguf(saved(pack([Raw("odd", [32, 2], type_id, bytes(64)), known]))).tensors
    assert listed in tensors["odd"].type
    assert (tensors["odd"].shape, tensors["odd"].nbytes) == ((2, 32), 64)
    assert tensors["known"].data.tobytes() == known.data
    with pytest.raises(UnsupportedError, match=f"'odd'.*{reason}"):
        _ = tensors["odd"].ggml_type


def test_a_cut_before_a_tensor_of_unknown_size_is_found(saved):
    content = pack([counting("known", 8), Raw("odd", [32], 156, bytes(32))])
    assert "need at least" in refusal(saved(content[:-32]))
