"""An adapter beside packed weights, on the GPU."""

from quantkit.convert.applying import with_adapters
from quantkit.format import open_gguf
from quantkit.runtime.options.adapters import parse_adapters
from tests.adapters.test_gguf import EVERY_MATRIX, summed, write_adapter
from tests.gpu import test_architectures
from tests.gpu.test_architectures import GPU, REFERENCE, assert_agree, logits_of, narrow, plan_of
from tests.runtime.common import INT8_MODEL_NMSE


def test_it_gives_the_merged_models_logits(use_gpu, tmp_path, monkeypatch):
    use_gpu("cuda")
    case = narrow("llama").but({"block_count": 1})
    model, adapter = case.write(tmp_path / "model.gguf", types="Q8_0"), tmp_path / "adapter.gguf"
    want = logits_of(
        plan_of(summed(model, write_adapter(adapter, model, EVERY_MATRIX), case=case), REFERENCE)
    )
    adapted = with_adapters(open_gguf(model), parse_adapters(adapter))
    monkeypatch.setattr(test_architectures, "open_gguf", lambda path: adapted)
    assert_agree(logits_of(plan_of(model, GPU)), want, INT8_MODEL_NMSE, has_experts=False)
