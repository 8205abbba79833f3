"""Gemma 4 behind the server, where a step has several sequences and only some rows reach its last blocks."""

from concurrent.futures import ThreadPoolExecutor

from tests.serve.test_hybrids import chat
from tests.tiny_decoders import DECODERS


def test_replies_side_by_side_are_those_given_alone(start, tmp_path):
    path = DECODERS["gemma4"].write(tmp_path / "m.gguf")
    chats = [[{"role": "user", "content": f"{number} on the shore " * (9 + number)}] for number in range(3)]
    alone, together = start(path, slots=1), start(path, context=1024, slots=3)
    want = [chat(alone, messages)[0] for messages in chats]
    assert len({message["content"] for message in want}) == 3
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda messages: chat(together, messages)[0], chats)) == want
