"""The q4_0 cache in each attention kernel, through the trials that a card must pass."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit import graph
from quantkit.kernels.backends import Choice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.trials import trials_of
from tests.runtime.test_cpu_nodes import attention_of

WINDOWED = attention_of(2, 1, 64, 96, turned=32, window=70, neox=True)
NORMED = replace(WINDOWED, k=graph.RmsNorm(64, WINDOWED.k, graph.Vector(64, "gain"), 1e-5))
SHARED = replace(WINDOWED, k=None, v=None, source=WINDOWED.cache)
LATENT = attention_of(3, 1, 192, 128, turned=64, latent=True, last=True)


def finding(node, key_type="q4_0", value_type="q4_0"):
    norms = [node.k] if isinstance(node.k, graph.RmsNorm) else []
    (trial,) = trials_of([node], norms, lambda _: None, Capacity(1, 64, key_type, value_type))
    return trial.run(Choice("cuda", 0).open_gpu(), np.random.default_rng(0))


@pytest.mark.parametrize(
    ("node", "capability", "value_type"),
    [(NORMED, 90, "q4_0"), (SHARED, 61, "q8_0"), (LATENT, 75, "f16")],
    ids=["normed", "shared-on-pascal", "latent-on-turing"],
)
def test_a_sound_card_passes(use_gpu, node, capability, value_type):
    use_gpu("cuda", capability)
    assert finding(node, "q4_0", value_type) is None
