"""Calibrated quantizing takes a GPU unasked."""

from itertools import repeat

import numpy as np

from quantkit.format import open_gguf
from quantkit.quantizer.calibrated import forecast
from quantkit.quantizer.texts import writing
from quantkit.reference.decode import decode
from quantkit.runtime import instance
from tests.quantizer.commands import quantize
from tests.tiny_models import write_llama


def test_the_model_is_timed_writes_and_is_compensated_on_the_gpu(use_gpu, tmp_path, monkeypatch):
    use_gpu("cuda")
    monkeypatch.setattr("quantkit.quantizer.texts.store.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(writing, "prompts_for", lambda *_: repeat("a"))  # the emulator is slow
    monkeypatch.setattr(forecast, "_FEW_TOKENS", 0)
    real, devices = instance.new_device, []
    monkeypatch.setattr(
        instance, "new_device", lambda on, *more: devices.append(on.device) or real(on, *more)
    )
    model, out = write_llama(tmp_path / "m.gguf", layers=1, ffn=256), tmp_path / "out.gguf"
    log = quantize(model, out, "--type", "Q8_0", "--calibration", "auto", "-c", 4, "--chunks", 1).stderr
    assert ("(writing text" in log, "The model writes" in log, "Using the CPU" in log) == (True, True, False)
    assert (set(devices), len(devices)) == ({"cuda:0"}, 5)  # rates, text, embedding, layer and head
    tensors = (open_gguf(path).tensors["blk.0.ffn_down.weight"] for path in (out, model))
    got, want = (decode(tensor.data, tensor.ggml_type) for tensor in tensors)
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
