"""However a prompt with images is cut, batched or reused, its logits are those of one step."""

import numpy as np
import pytest

import quantkit
from quantkit.opening import open_engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.generate.lookup import Lookup
from quantkit.runtime.image_encoder import Encoder
from quantkit.runtime.options.settings import Settings
from tests.gpu.conftest import use_gpu  # noqa: F401
from tests.images.checkpoints import asking, noise, prompt_of
from tests.kernels.harness import nmse
from tests.runtime.common import F16_CACHE_ERROR, Recital, finish

FLOAT_NMSE = 1e-5
WIDE, TALL = noise(90, 50), noise(40, 70, seed=1)


def load(path, **options):
    return quantkit.load(path, backend="reference", **options)


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=F16_CACHE_ERROR / 4)


@pytest.fixture
def encoded(monkeypatch):
    tiles, vectors = [], Encoder.vectors
    monkeypatch.setattr(Encoder, "vectors", lambda self, tile: tiles.append(tile) or vectors(self, tile))
    return tiles


@pytest.mark.parametrize("name", ["gemma3", "qwen3vl", "qwen3.5"])
def test_short_steps_and_decoding(seeing, name, encoded):
    prompt = prompt_of(model := load(seeing(name)), asking("Look at", WIDE, "and", TALL, "and tell me"))
    want = model._engine.all_logits(prompt)
    encoded.clear()
    engine = load(seeing(name))._engine
    engine.loaded_plan().rows = 19
    tokens = prompt_of(type(model)(engine), asking("Look at", WIDE, "and", TALL, "and tell me"))[:-4]
    for position in range(len(tokens), len(prompt)):
        assert_close(engine.next_logits(tokens, growing=True), want[position - 1])
        tokens.append(prompt[position])
    assert len(encoded) == 2


@pytest.mark.parametrize("name", ["gemma4", "qwen2.5vl"])
def test_a_batch_mixes_images_and_text(seeing, name):
    model = load(seeing(name))
    parts = [
        ["x" * 30, WIDE, "what?"],
        ["only text, at some length"],
        [TALL, WIDE, "both?"],
        ["y" * 90, TALL, "and?"],
    ]
    jobs = [Recital(prompt := prompt_of(model, asking(*each)), len(prompt) - 3) for each in parts]
    wanted = [model._engine.all_logits(job.text)[job.first :] for job in jobs]
    finish(Batch(model._engine, 4, rows=24), *jobs)
    for job, want in zip(jobs, wanted, strict=True):
        assert job.error is None
        assert_close(job.logits, want)


@pytest.mark.parametrize("name", ["gemma3", "qwen2vl"])
def test_a_cached_prefix_may_end_within_an_image(seeing, name, encoded):
    model = load(seeing(name))
    first, second, other = (
        prompt_of(model, asking("x" * 52, picture, text))
        for picture, text in ((WIDE, "a"), (WIDE, "b"), (TALL, "b"))
    )
    assert second[63] < 0 > second[64]
    wanted = [model._engine.all_logits(prompt)[-1:] for prompt in (first, second, other)]
    batch, jobs = Batch(model._engine, 1), [Recital(prompt, len(prompt)) for prompt in (first, second, other)]
    finish(batch, *jobs)
    assert [job.reused for job in jobs] == [0, 64, 0]
    for job, want in zip(jobs, wanted, strict=True):
        assert_close(job.logits, want)


def test_a_chat_encodes_each_image_once(seeing, encoded):
    model, messages = load(seeing("gemma3")), asking(WIDE, "What is it?")
    options = {"max_tokens": 3, "seed": 0, "repeat_penalty": 1.3, "dry_multiplier": 1.0, "draft_max": 4}
    reply = "".join(model.chat(messages, **options))
    list(model.chat([*messages, {"role": "assistant", "content": reply}, *asking(TALL, "And?")], **options))
    assert len(encoded) == 2


def test_a_draft_stops_before_an_image():
    assert Lookup([1, 2, 3, 4, 5, -9, -8, 1, 2, 3, 4]).continuation(8) == (4, [5])


def test_a_step_holds_an_image_that_cannot_be_cut(seeing):
    model = load(seeing("gemma4"), image_max_tokens=280)
    prompt = prompt_of(model, asking("Here", noise(200, 140)))
    assert sum(token < 0 for token in prompt) == 280
    assert np.isfinite(model._engine.next_logits(prompt)).all()


def test_a_projector_changes_no_bit_of_text_and_loads_nothing(seeing):
    model, text = load(seeing("qwen3vl")), list(range(5, 40))
    np.testing.assert_array_equal(model.logits(text), load(seeing("qwen3vl"), mmproj=False).logits(text))
    assert "_encoder" not in vars(model._engine.vision)


def assert_as_reference(path, device, **options):
    messages = asking(TALL, "Hi")
    want = (reference := load(path, **options))._engine.next_logits(prompt_of(reference, messages))
    model = quantkit.load(path, device, **options)
    assert nmse(model._engine.next_logits(prompt_of(model, messages)), want) < FLOAT_NMSE
    return model


@pytest.mark.parametrize("name", ["gemma4-edge", "qwen3vl"])
def test_on_the_cpu(seeing, name):
    assert_as_reference(seeing(name), "cpu")


def test_on_a_gpu(seeing, use_gpu):  # noqa: F811
    use_gpu()
    model = assert_as_reference(seeing("qwen2.5vl"), "cuda", image_max_tokens=15, context=64)
    assert model._engine.vision._home == "cuda:0"


def test_the_encoder_takes_only_the_room_that_the_model_leaves_on_a_gpu(seeing):
    def placed(vram):
        engine = open_engine(seeing("gemma3"), Settings(ram=1 << 33, vram=[vram], context=64, mmproj=True))
        layout = engine.placer().place(engine.context)
        return layout.shares["cuda:0"].footprint.total, layout.used, engine.vision.home_in(layout)[0]

    needed, used, home = placed(1 << 33)
    assert (used, home) == (["cuda:0"], "cuda:0")
    assert placed(needed + 1000)[1:] == (["cuda:0"], "cpu")
