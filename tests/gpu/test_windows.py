"""Window pages that go from a GPU to the host and back, beside those of another device."""

import numpy as np

from quantkit.format import open_gguf
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.windows import WindowSizes
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.gpu.test_architectures import narrow
from tests.gpu.test_hybrids import GPU, REFERENCE
from tests.runtime.common import some_tokens


def test_a_snapshot_comes_back_with_the_same_bits(use_gpu, tmp_path):
    use_gpu()
    path = narrow("gemma3").but({"attention.sliding_window_pattern": 0}).write(tmp_path / "m.gguf", vocab=300)
    engine, capacity = Engine(open_gguf(path), Settings()), Capacity(4, 64, window_page_count=2)
    layers = [
        (engine.new_device(choice, capacity), range(n, n + 1)) for n, choice in enumerate((GPU, REFERENCE))
    ]
    cache = CacheManager(plan := Plan(engine.architecture, engine.ops, layers), 4, 0, WindowSizes(1, 1, 2, 2))
    tokens = some_tokens(130, vocabulary=300)
    cache.begin("first", "", tokens, 130, 0, [64])
    steps = [cache.run({"first": tokens[a:b]}, [0]) for a, b in ((0, 64), (64, 66), (66, 128), (128, 130))]
    cache.end("first")
    assert plan._on_host
    assert cache.begin("second", "", tokens[:66], 66, 64) == 64
    np.testing.assert_array_equal(cache.run({"second": tokens[64:66]}, [0]), steps[1])
