"""A model with sliding windows behind the server, and prefixes that outlast it."""

from quantkit.runtime.cache.step import PAGE
from tests.runtime.chats import SYSTEM, question
from tests.runtime.test_windows import write_gemma
from tests.serve.test_hybrids import chat

LONG = {"role": "assistant", "content": "let me see " * 150 + "</think>so"}


def test_a_chat_resumes_once_its_reasoning_is_dropped_and_after_a_restart(start, tmp_path):
    path, settings = write_gemma(tmp_path / "m.gguf"), {"prompt_cache": tmp_path}
    client = start(path, context=4096, slots=1, settings=settings)
    assert chat(client, [SYSTEM, question(0), LONG, {"role": "tool", "content": "1"}])[1] == 0
    message, reused = chat(client, later := [SYSTEM, question(0), LONG, question(1)])
    assert reused >= 4 * PAGE
    assert chat(client, later, cache_prompt=False) == (message, 0)
    restarted = start(path, context=2048, slots=2, settings=settings)
    assert chat(restarted, later, cache_salt="another") == (message, 0)
    again, from_disk = chat(restarted, later)
    assert again == message
    assert from_disk >= reused
