"""From messages to tokens."""

import gc

import pytest

import quantkit
from quantkit.errors import ArgumentError, ContextFullError, TemplateError, UnsupportedError
from quantkit.format import open_gguf
from quantkit.runtime.images.parts import with_images
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.commands import run_cli
from tests.images.checkpoints import IDS, MARKERS, asking, noise, prompt_of
from tests.runtime.common import ask
from tests.text.test_published import folder  # noqa: F401
from tests.tiny_models import write_llama


def load(path, **options):
    return quantkit.load(path, backend="reference", **options)


def spelled(model, prompt):
    return "".join("#" if token < 0 else model.tokenizer.decode([token], special=True) for token in prompt)


def count(model, picture):
    return sum(token < 0 for token in prompt_of(model, asking(picture)))


def test_typed_markers_stay_text(seeing):
    model, typed = load(seeing("gemma3")), " ".join(MARKERS)
    prompt = prompt_of(model, asking(typed, noise(9, 9), "<start_of", "_image>"))
    assert [token for token in prompt if token in IDS.values()] == [
        IDS["<start_of_image>"],
        IDS["<end_of_image>"],
    ]
    image = f"\n\n<start_of_image>{'#' * 16}<end_of_image>\n\n"
    assert spelled(model, prompt) == f"<|turn|>{typed}{image}<start_of\n_image><|turn|>"


def test_templates_that_take_only_strings_or_only_parts(seeing):
    model = load(seeing("qwen2vl"))
    messages = with_images([*ask("Hi"), *asking("a", noise(32, 16), "b")], model._engine)

    def through(body):
        source = "{% for m in messages %}" + body + "|{% endfor %}"
        return spelled(model, ChatTemplate(model._engine.file, model.tokenizer, source).encode(messages))

    whole = "Hi|a<|vision_start|>########<|vision_end|>b|"
    assert through("{{ m.content }}") == through("{{ '' + m.content }}") == whole
    parts = "{% for p in m.content %}{{ '<|image_pad|>' if p.type == 'image' else p.text }}{% endfor %}"
    assert through(parts) == "Hi|a########b|"
    with pytest.raises(TemplateError, match="wrote 0 image"):
        through("{{ m.role }}")


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "qwen2vl"])
def test_any_shape_keeps_within_the_limit(seeing, name):
    model = load(seeing(name), image_max_tokens=20)
    for size in [(1, 1), (3000, 1), (2, 900), (500, 500), (57, 25)]:
        assert 0 < count(model, noise(*size)) <= 20


def test_an_image_leaves_half_of_a_small_context_to_text(seeing):
    assert count(load(seeing("qwen2vl")), noise(400, 400)) == 36
    model = load(seeing("qwen2vl"), context=50)
    assert count(model, noise(400, 400)) == 25
    with pytest.raises(ContextFullError, match="images take at least 75"):
        model.chat(asking(*[noise(400, 400)] * 9))
    with pytest.raises(ArgumentError, match="at least 16 tokens"):
        load(seeing("gemma3"), image_max_tokens=15)


def test_ids_follow_the_pixels_and_keep_them_no_longer_than_needed(seeing):
    model, other = load(seeing("gemma3")), noise(32, 32)
    other.putpixel((31, 31), (1, 2, 3))
    first, again, changed = (prompt_of(model, asking(each)) for each in (noise(32, 32), noise(32, 32), other))
    assert first == again
    assert not {token for token in first if token < 0} & set(changed)
    with pytest.raises(ArgumentError, match="not in the vocabulary"):
        model.logits(list(map(int, first)))
    del first, again, changed
    gc.collect()
    assert not model._engine.vision._tiles.living


def test_a_model_without_a_projector_says_why(seeing, tmp_path):
    messages = asking(noise(9, 9))
    with pytest.raises(UnsupportedError, match=r"cannot take images.*--no-mmproj"):
        load(seeing("gemma3"), mmproj=False).chat(messages)
    with pytest.raises(UnsupportedError, match=r"cannot take images.*Use SmolVLM"):
        load(write_llama(tmp_path / "m.gguf")).chat(messages)
    with pytest.raises(ArgumentError, match="is for a gemma3 model"):
        load(seeing("smolvlm"), mmproj=seeing("gemma3").with_name("mmproj-m.gguf"))
    with pytest.raises(UnsupportedError, match="is not a projector"):
        load(seeing("smolvlm"), mmproj=seeing("smolvlm"))


def test_the_run_command(seeing, tmp_path):
    path, options = seeing("smolvlm"), ("--backend", "reference", "--temp", 0, "-n", 6)
    for seed in (0, 1):
        noise(50, 40, seed).save(tmp_path / f"{seed}.png")
    images = "--image", tmp_path / "0.png", "--image", tmp_path / "1.png"
    reply = load(path).chat(asking(noise(50, 40), noise(50, 40, 1), "Hi"), temperature=0, max_tokens=6)
    text, work = "".join(reply), reply.statistics().partition(" tokens")[0]
    once = run_cli("run", path, *options, *images, "-p", "Hi")
    chat = run_cli("run", path, *options, *images, input="Hi\n")
    assert text
    assert once.stdout == chat.stdout != ""
    assert work in once.stderr
    assert work in chat.stderr
    for more, cause in [
        (["--no-mmproj"], "cannot take images"),
        (["--raw"], "no place for an image"),
        (["--mmproj", tmp_path / "absent.gguf"], "absent.gguf"),
        (["--mmproj", path, "--no-mmproj"], "Drop one"),
        (["--image", path], "is not a JPEG"),
    ]:
        result = run_cli("run", path, *options, *images, "-p", "Hi", *more)
        assert result.exit_code
        assert cause in result.stderr


@pytest.mark.parametrize(
    ("vocabulary", "template", "family", "want"),
    [
        ("gemma-4", "google-gemma-4-31B-it", "gemma4", "<|turn>user\n<|image>####<image|>"),
        ("qwen35", "Qwen3.5-4B", "qwen3.5", "<|im_start|>user\n<|vision_start|>####<|vision_end|>"),
    ],
)
def test_published_templates(folder, seeing, vocabulary, template, family, want):  # noqa: F811
    file, source = (
        open_gguf(folder / f"ggml-vocab-{vocabulary}.gguf"),
        folder / "templates" / f"{template}.jinja",
    )
    tokenizer, engine = Tokenizer(file), load(seeing(family), image_max_tokens=4)._engine
    typed = "<|image|><|image><|image_pad|>"
    messages = with_images(asking(noise(30, 30), typed), engine)
    prompt = ChatTemplate(file, tokenizer, source.read_text("utf-8")).encode(messages)
    pieces = ["#" if token < 0 else tokenizer.decode([token], special=True) for token in prompt]
    assert want + typed in "".join(pieces)
    assert "<|image|>" not in pieces
    assert pieces.count("<|image>") == want.count("<|image>")
