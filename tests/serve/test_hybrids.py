"""A model with recurrent state behind the server: what it rereads, and what its snapshots give away."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from quantkit.format import open_gguf
from quantkit.runtime.cache.step import PAGE
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.runtime.chats import SYSTEM, after_last_question, question, write_thinker
from tests.serve.common import CHAT
from tests.serve.test_privacy import SECRET, cached


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("hybrid") / "m.gguf", "qwen35")


@pytest.fixture(scope="module")
def template(path):
    return ChatTemplate(file := open_gguf(path), Tokenizer(file))


def chat(client, messages, **fields):
    """The reply, and how many tokens were reused."""
    status, reply = client.ask(CHAT, {"messages": messages, "max_tokens": 8, "temperature": 0, **fields})
    assert status == 200, reply
    return reply["choices"][0]["message"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_ten_turns_of_two_chats_reread_nothing_before_the_previous_question(start, path, template):
    client = start(path, context=4096, slots=2)

    def converse(first):
        messages = [SYSTEM]
        for turn in range(10):
            least = after_last_question(template, messages) - PAGE if turn else 0
            messages.append(question(first + turn))
            message, reused = chat(client, messages)
            assert reused >= least
            messages.append(message | {"content": "so it is " * turn})
        return messages[:-1], message

    with ThreadPoolExecutor(2) as pool:
        for messages, message in list(pool.map(converse, (0, 1))):
            assert chat(client, messages, cache_prompt=False) == (message, 0)


def test_the_last_question_outlasts_many_steps_of_an_agent(start, path, template):
    """The next question drops the reasoning of them all."""
    client, messages = start(path, context=4096, slots=1, prefill=False), [SYSTEM, question(0)]
    least = after_last_question(template, messages) - PAGE
    for step in range(12):
        chat(client, messages)
        messages.append({"role": "assistant", "content": f"{'let me see ' * 12}</think>step {step}"})
    assert chat(client, [*messages, question(1)])[1] >= least
    assert chat(client, [SYSTEM, question(2)])[1] > len(template.encode([SYSTEM], False)) - PAGE > 0


def test_a_right_guess_looks_like_a_wrong_one(start, path):
    client = start(path, context=4096)
    assert cached(client, SECRET) == 0
    assert cached(client, [*SECRET, 7, 7]) == len(SECRET)
    guesses = [[*SECRET[:100], digit, *ending] for digit in range(3, 7) for ending in ([9], [])]
    assert {cached(client, guess) for guess in [[*SECRET[:-1], 9], *guesses]} == {64}


def test_the_end_of_a_message_is_no_place_to_resume(start, path, template):
    client = start(path, context=4096)
    right, wrong = (SYSTEM | {"content": f"{SYSTEM['content']} The PIN is {pin}"} for pin in (1234, 1235))
    pages, rest = divmod(len(template.encode([right], False)), PAGE)
    assert rest > 8
    chat(client, [right, question(0)])
    assert chat(client, [wrong, question(1)])[1] == chat(client, [right, question(2)])[1] == pages * PAGE


def test_keys_salts_and_uncached_prompts_share_no_snapshot(start, path):
    client = start(path, context=4096, api_keys=("a", "b"))
    tenants = [(replace(client, key=key), salt) for key in "ab" for salt in (None, "x")]
    assert cached(tenants[0][0], SECRET, cache_prompt=False) == 0
    for want in (0, 64):
        assert [cached(own, SECRET, cache_salt=salt) for own, salt in tenants] == [want] * 4
    assert cached(tenants[0][0], SECRET, cache_prompt=False) == 0
