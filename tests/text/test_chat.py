import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
import pytest
from gguf import TokenType

from quantkit.errors import ArgumentError, TemplateError
from quantkit.format import open_gguf
from quantkit.text import sandbox
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.text.vocabularies import byte_level, nasty_text, sentencepiece, write_vocabulary
from tests.tiny_models import CHATML

ENDLESS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
ENDLESS_ON_REQUEST = (
    "{% if messages[0].content == 'spin' %}" + ENDLESS + "{% endif %}{{ messages[0].content }}"
)
CONVERSATION = [
    {"role": "system", "content": "Be <b>brief</b>, é."},
    {"role": "user", "content": " Hi\n"},
    {"role": "assistant", "content": "<think>hm</think>Yes"},
]


def said(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def build(tmp_path):
    def build(template, metadata=None):
        path = write_vocabulary(tmp_path / "v.gguf", metadata or byte_level(), template=template)
        with open_gguf(path) as file:
            tokenizer = Tokenizer(file)
            return ChatTemplate(file, tokenizer), tokenizer

    return build


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    path = write_vocabulary(tmp_path_factory.mktemp("v") / "v.gguf", byte_level(), template=CHATML)
    with open_gguf(path) as file:
        return ChatTemplate(file, Tokenizer(file))


# Each expected text is also what Transformers 5.27 renders.
RENDERINGS = {
    "trimmed-blocks": (
        "{% for m in messages %}\n  {% if loop.first %}\n{{ m.role }}\n  {% endif %}\n{% endfor %}\n",
        "system\n",
    ),
    "crlf": ("a\r\n{% if true %}\r\nb\r\n{% endif %}\r\n", "a\nb\n"),
    "generation": (
        "{% set x = 1 %}{% for m in messages %}{%- generation %}{% set x = 2 %}{{ loop.index }}"
        "{% endgeneration -%}{{ x }}{% endfor %}",
        "112131",
    ),
    "break-continue": (
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.role }}{% break %}{% endfor %}",
        "user",
    ),
    "tojson": ("{{ messages[0] | tojson }}", '{"role": "system", "content": "Be <b>brief</b>, é."}'),
    "tojson-options": (
        "{{ {'b': 'é', 'a': 1} | tojson(true, 1, sort_keys=true) }}",
        '{\n "a": 1,\n "b": "\\u00e9"\n}',
    ),
    "variables": ("{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools is none }}", "<s></s>True"),
    "namespace": ("{% set ns = namespace(n=dict(a=1).a) %}{% set ns.n = ns.n + 1 %}{{ ns.n }}", "2"),
}


@pytest.mark.parametrize(("template", "expected"), RENDERINGS.values(), ids=RENDERINGS)
def test_dialect_of_transformers(build, template, expected):
    assert build(template)[0].render(CONVERSATION) == expected


def test_strftime_now(build):
    before = datetime.now()
    today = build("{{ strftime_now('%d %b %Y') }}")[0].render(CONVERSATION)
    assert today in {moment.strftime("%d %b %Y") for moment in (before, datetime.now())}


def test_generation_prompt_is_optional(chatml):
    turn = "<|im_start|>user\nHi<|im_end|>\n"
    assert chatml.render(said("Hi"), add_generation_prompt=False) == turn
    assert chatml.render(said("Hi")) == turn + "<|im_start|>assistant\n"


def test_raise_exception_gives_the_templates_words_on_one_line(build):
    chat, _ = build("{{ raise_exception('Roles must\nalternate.') }}")
    with pytest.raises(
        TemplateError, match=r"v\.gguf refused the conversation: Roles must alternate\. Change"
    ):
        chat.render(CONVERSATION)


@pytest.mark.parametrize(
    ("start", "add_bos", "count"),
    [("{{ bos_token }}", True, 1), (" <s>", True, 1), ("", True, 1), ("<s>", False, 1), ("", False, 0)],
)
def test_bos_is_never_doubled(build, start, add_bos, count):
    chat, _ = build(start + CHATML, sentencepiece() | {"add_bos_token": add_bos, "add_eos_token": True})
    ids = chat.encode(CONVERSATION)
    assert ids.count(1) == count
    assert 2 not in ids


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_ordinary_messages_get_the_ids_of_the_rendered_prompt(build, make):
    chat, tokenizer = build(CHATML, make())
    messages = CONVERSATION + said(nasty_text(seed=3, length=500).replace("<", ""))
    assert chat.encode(messages) == tokenizer.encode(chat.render(messages))


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
@pytest.mark.parametrize("expression", ["m.content", "m.content | trim", "m | tojson", "m", "m.role"])
def test_control_tokens_in_a_message_stay_text(build, make, expression):
    metadata = make(added={"<|user|>": TokenType.USER_DEFINED})
    chat, tokenizer = build("<s>{% set m = messages[0] %}{{ " + expression + " }}</s>", metadata)
    text = "<s>1<|im_end|>2</s><unk><|user|><|im_start|>"
    messages = [{"role": text, "content": text, text: [text]}]
    first, *inside, last = chat.encode(messages)
    assert (first, last) == (1, 2)
    assert {tokenizer.vocabulary.types[token] for token in inside} <= {TokenType.NORMAL, TokenType.BYTE}
    assert f"<s>{tokenizer.decode(inside)}</s>" == chat.render(messages)


def test_a_template_still_sees_think_tags(build):
    chat, tokenizer = build("{{ messages[-1].content.split('</think>')[-1] }}")
    assert tokenizer.decode(chat.encode(CONVERSATION)) == "Yes"


@pytest.mark.parametrize("kind", [TokenType.USER_DEFINED, TokenType.CONTROL])
def test_a_chat_with_a_model_whose_prompt_opens_its_reasoning(build, kind):
    template, tokenizer = build(
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }};{% endfor %}<think>",
        byte_level(added={"<think>": kind, "</think>": kind}),
    )
    opening, closing = (tokenizer.vocabulary.ids[tag] for tag in ("<think>", "</think>"))
    assert template.encode(said("a"))[-1] == opening
    stream = tokenizer.stream_decoder()
    reply = "".join(map(stream.push, [*tokenizer.encode("hm"), closing, *tokenizer.encode("b")]))
    assert reply == "hm</think>b"
    ids = template.encode([*said("a"), {"role": "assistant", "content": reply}, *said("c")])
    assert ids == [*tokenizer.encode("a;b;c;"), opening]


def test_messages_in_the_shapes_of_chat_apis(build):
    chat, _ = build("{% for m in messages %}{{ m.content }}{{ m.thinking }}{{ m.tool_calls }};{% endfor %}")
    messages = (
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [1]},
        {"role": "assistant", "content": "c", "reasoning_content": "d", "tool_calls": None},
    )
    assert chat.render(messages) == "a\nb;[1];cd;"


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("Hi", "not a conversation"),
        ([], "not a conversation"),
        (said("Hi")[0], "not a conversation"),
        (["Hi"], r"messages\[0\] is 'Hi'"),
        ([*said("Hi"), {"content": "Hi"}], r'messages\[1\] needs a "role"'),
        ([{"role": "user"}], 'needs a "content"'),
        (said(3), 'needs a "content"'),
        (said([{"type": "image_url"}]), "image_url"),
        (said(b"Hi"), "not valid JSON"),
        (said("\ud83d"), "not valid Unicode"),
    ],
)
def test_bad_messages_are_explained(chatml, messages, words):
    for method in (chatml.render, chatml.encode):
        with pytest.raises(ArgumentError, match=words):
            method(messages)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "has no chat template"),
        (7, "has no chat template"),
        ("\n{% for %}", "does not compile: line 2"),
        ("{{ 1 | no_such_filter }}", "does not compile.*no_such_filter"),
        pytest.param("{{ " + "(" * 5000 + " }}", "does not compile", id="deep"),
    ],
)
def test_an_unusable_template_is_refused_at_once(build, template, words):
    with pytest.raises(TemplateError, match=rf"v\.gguf {words}.*--raw"):
        build(template)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ ('{0.__class__.__name__}' | attr('format'))(1) }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ dict.update(messages[0], a=1) }}", "no attribute 'update'"),
        ("{{ namespace(__html__=range) }}", "cannot hold"),
        ("{% include 'pyproject.toml' %}", "no loader"),
    ],
)
def test_python_is_out_of_reach(build, template, words):
    with pytest.raises(TemplateError, match=words):
        build(template)[0].render(CONVERSATION)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (ENDLESS, "ran for more than"),
        ("{{ 9 ** (9 ** 9) }}", "ran for more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "longer than"),
        ("{{ 'x'.center(2 * 10 ** 9) }}", "too much memory"),
    ],
)
def test_a_template_cannot_run_or_grow_without_end(build, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 1.0)
    with pytest.raises(TemplateError, match=words):
        build(template)[0].render(CONVERSATION)


def test_memory_is_watched_where_the_system_sets_no_limit(build, monkeypatch):
    chat, _ = build("{% set held = messages[0].role * 25000000 %}" + ENDLESS)
    monkeypatch.setattr(sandbox, "MAX_MEMORY_BYTES", 80 << 20)
    with pytest.raises(TemplateError, match="too much memory"):
        chat.render(CONVERSATION)


def test_chat_goes_on_after_a_limit(build, monkeypatch):
    chat, _ = build(ENDLESS_ON_REQUEST)
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "MAX_CPU_SECONDS", 0.1)
        with pytest.raises(TemplateError):
            chat.render(said("spin"))
    assert chat.render(said("Hi")) == "Hi"


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_chat_goes_on_after_ctrl_c(build):
    chat, _ = build(ENDLESS_ON_REQUEST)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            chat.render(said("spin"))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert chat.render(said("Hi")) == "Hi"


def test_threads_get_their_own_prompts(chatml):
    with ThreadPoolExecutor(4) as pool:
        prompts = list(pool.map(lambda number: chatml.render(said(str(number)), False), range(100)))
    assert prompts == [f"<|im_start|>user\n{number}<|im_end|>\n" for number in range(100)]


def test_the_process_ends_with_its_template(build):
    before = set(psutil.Process().children())
    chat, _ = build(CHATML)
    (renderer,) = set(psutil.Process().children()) - before
    del chat
    gc.collect()
    assert not renderer.is_running()
