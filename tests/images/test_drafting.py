"""Drafts after an image."""

import pytest

import quantkit
from quantkit.sources.prepare import convert_model
from tests.images import checkpoints
from tests.images.checkpoints import asking, noise, write_seeing
from tests.runtime.drafts import Clock


@pytest.mark.parametrize("kind", ["draft-mtp", "draft-simple"])
def test_a_reply_about_an_image_is_the_same_with_drafts(tmp_path, monkeypatch, kind):
    config, *rest = checkpoints.FAMILIES["qwen3.5"]
    config = config | {"text_config": config["text_config"] | {"mtp_num_hidden_layers": 1}}
    monkeypatch.setitem(checkpoints.FAMILIES, "qwen3.5", (config, *rest))
    convert_model(str(write_seeing(tmp_path / "checkpoint", "qwen3.5")), path := tmp_path / "m.gguf", "F16")
    draft = path if kind == "draft-simple" else None
    model, clock = quantkit.load(path, backend="reference", spec_type=kind, draft=draft), Clock(monkeypatch)
    clock.cheap += [model._engine.draft_model.loaded_plan()] if draft else []
    model._drafter._guesser.usual_cost = 0.05
    messages = asking("Look at", noise(90, 50), "and tell me")
    plain, drafted = (model.chat(messages, max_tokens=12, temperature=0, draft_max=most) for most in (0, 4))
    assert "".join(plain) == "".join(drafted)
    assert "drafted tokens" in drafted.statistics()
