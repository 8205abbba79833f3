"""A draft head on a GPU, and which replies are drafted there."""

import quantkit
from quantkit.runtime.generate.sampling import Sampling
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, narrow
from tests.kernels.harness import nmse
from tests.runtime.common import some_tokens
from tests.runtime.drafts import guesses


def test_a_head_runs_and_leaves_repeatable_replies_alone(use_gpu, tmp_path):
    use_gpu()
    case = narrow("qwen35").but({"block_count": 2, "nextn_predict_layers": 1})
    path, tokens = case.write(tmp_path / "m.gguf", vocab=300), some_tokens(6, vocabulary=300)
    model, reference = quantkit.load(path, "cuda", context=128), quantkit.load(path, backend="reference")
    assert nmse(guesses(model, tokens, [9]), guesses(reference, tokens, [9])) < FLOAT_MODEL_NMSE
    samplings = Sampling(), Sampling(seed=1), Sampling(temperature=0)
    assert [bool(model._drafter.stream(tokens, each)) for each in samplings] == [True, False, False]
