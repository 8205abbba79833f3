"""On a GPU, the decoders of `tiny_decoders.py` that have an operation which no other model has."""

import pytest

from quantkit.kernels.backends import Choice
from tests.gpu import ON_HARDWARE
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, REFERENCE, assert_agree, logits_of, plan_of
from tests.tiny_decoders import DECODERS

EMULATED = ("gemma4", "gemma4-experts", "gpt-oss", "mistral3")
_WIDTHS = ("embedding_length", "feed_forward_length", "expert_feed_forward_length")


def narrow(case):
    """Its matrices are quick to emulate."""
    own = [key for key in (*_WIDTHS[2:], "embedding_length_per_layer_input") if case.keys.get(key)]
    return case.but(dict.fromkeys([*_WIDTHS[:2], *own], 64))


@pytest.mark.parametrize("name", DECODERS if ON_HARDWARE else EMULATED)
def test_in_float32(use_gpu, tmp_path, name):
    use_gpu("cuda", None if ON_HARDWARE else 90)
    case = DECODERS[name] if ON_HARDWARE else narrow(DECODERS[name])
    path = case.write(tmp_path / "m.gguf")
    got, want = (logits_of(plan_of(path, on)) for on in (Choice("cuda", 0), REFERENCE))
    assert_agree(got, want, FLOAT_MODEL_NMSE, "expert_count" in case.keys)
