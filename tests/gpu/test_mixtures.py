"""Streams and sparse attention on a GPU: each kernel, and whole models."""

from functools import partial

import numpy as np
import pytest

from quantkit.kernels.backends import Choice
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.device import GpuDevice
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE
from tests.kernels.harness import nmse
from tests.mixture_runs import decisive_tokens, plan_of
from tests.sampling import only
from tests.sparse_checks import CASES, assert_as_reference, steps_through
from tests.tiny_mixtures import SHORT

GPU = Choice("cuda", 0)
# Beyond one launch of the indexer and one key to each of its threads, or beyond one block.
LENGTHS = {"indexer-with-ties": 270, "blocks-longer-than-a-page": 130, "chosen-blocks-in-q8": 40}


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(use_gpu, name):
    use_gpu("cuda", 90)
    assert_as_reference(
        partial(GpuDevice, backend=GPU.open_gpu()), name, steps_through(LENGTHS.get(name, 24))
    )


@pytest.mark.parametrize("name", only(["qwen4exp"], ["deepseek4", "qwen4exp", "glm5-next"]))
def test_a_prompt_and_then_two_sequences_decoding(use_gpu, tmp_path, name):
    """The last layer is on another device, to which a shared choice must travel."""
    use_gpu("cuda", 90)
    tokens = decisive_tokens(path := SHORT[name].write(tmp_path / "m.gguf"), 18)
    steps = [{0: tokens[:16]}, *({0: [tokens[16 + n]], 1: [tokens[n]]} for n in range(2))]

    def logits(*choices):
        plan, table = plan_of(path, Capacity(2, 16, state_slots=2), *choices), PageTable(2)
        return np.vstack(
            [plan.run(table.extend(step, range(len(step)) if 1 in step else [15])) for step in steps]
        )

    reference = Choice("reference")
    assert (
        nmse(logits(*[GPU, reference][:: -1 if name == "qwen4exp" else 1]), logits(reference))
        < FLOAT_MODEL_NMSE
    )
