"""Short steps are padded, so that a few graphs serve every mix of sequences."""

from itertools import product

import numpy as np
import pytest

from quantkit.format import open_gguf
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.runtime.cache.step import PageTable
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.shapes import StepShape
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.plan import Plan
from tests.gpu import test_decoders
from tests.gpu.emulator import emulation_of
from tests.gpu.test_architectures import FLOAT_MODEL_NMSE, GPU, REFERENCE, narrow
from tests.kernels.harness import nmse
from tests.runtime.common import some_tokens
from tests.tiny_decoders import DECODERS
from tests.tiny_mixtures import SHORT

# The rows of each sequence. The second and fourth step replay the graphs of the first and third.
MIXES = ([7, 1, 1, 1, 2], [1, 1, 1, 1, 1, 1, 3], [1] * 9, [1] * 10, [2, 1])


def plan_of(path, choice, sequences):
    engine = Engine(open_gguf(path), Settings())
    device = engine.new_device(choice, Capacity(sequences, 64, state_slots=sequences))
    return Plan(engine.architecture, engine.ops, [(device, range(engine.architecture.layer_count))])


def logits_of(path, choice, mixes):
    plan, pages = plan_of(path, choice, 10), PageTable(10)
    for seed, mix in enumerate(mixes):
        additions = {name: some_tokens(rows, 10 * seed + name, 300) for name, rows in enumerate(mix)}
        yield from plan.run(pages.extend(additions, range(sum(mix))))


def test_padding_changes_no_row_and_no_state(use_gpu, tmp_path):
    calls = emulation_of(use_gpu("cuda", 90, emulated=True)).calls
    path = narrow("qwen35moe").write(tmp_path / "m.gguf", vocab=300)
    pairs = zip(logits_of(path, GPU, MIXES), logits_of(path, REFERENCE, MIXES), strict=True)
    assert max(nmse(got, want) for got, want in pairs) < FLOAT_MODEL_NMSE
    assert (calls["cuGraphInstantiateWithFlags"], calls["cuGraphLaunch"]) == (3, 5)


@pytest.mark.parametrize(
    "case", [test_decoders.narrow(DECODERS["gemma4"]), SHORT["deepseek4"]], ids=["shared", "sparse"]
)
def test_other_caches_have_the_bits_that_they_have_without_padding(use_gpu, tmp_path, monkeypatch, case):
    use_gpu("cuda", 90, emulated=True)
    path, mixes = case.write(tmp_path / "m.gguf", vocab=300), ([7, 1, 1], [1, 1])
    padded = list(logits_of(path, GPU, mixes))
    monkeypatch.setattr(StepShape, "suits_graph", False)
    np.testing.assert_array_equal(padded, list(logits_of(path, GPU, mixes)))


def test_every_short_step_has_one_of_few_shapes():
    shapes = {
        StepShape(rows, kept, blocks, 1 if blocks == rows else rows, 256).padded(
            1024, has_state=True, has_kept_blocks=False
        )
        for rows in range(1, 65)
        for kept, blocks in product({0, 1, min(rows, 8), min(rows, 9), rows}, range(1, rows + 1))
    }
    assert len(shapes) == 90


def test_changing_drafts_capture_few_graphs(use_gpu, tmp_path, monkeypatch):
    calls, rng = emulation_of(use_gpu("cuda", 90, emulated=True)).calls, np.random.default_rng(0)
    plan = plan_of(narrow("qwen35").write(tmp_path / "m.gguf", vocab=300), GPU, 16)
    monkeypatch.setattr(Gpu, "load_all", lambda _, launches: list(launches))
    monkeypatch.setattr(Gpu, "run", lambda *_: None)
    for _ in range(100):
        mix = rng.integers(1, 5, rng.integers(9, 17))
        plan.run(PageTable(16).extend({name: [1] * rows for name, rows in enumerate(mix)}, range(sum(mix))))
    assert calls["cuGraphLaunch"] == 100
    assert calls["cuGraphInstantiateWithFlags"] <= 4
