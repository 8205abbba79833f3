import time

import numpy as np
import openai

from quantkit.format import open_gguf
from quantkit.serve.generation import Generation
from quantkit.text.tokenizer import Tokenizer
from tests.runtime.common import ask

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": ask("Hi"), "max_tokens": 3}
ENDLESS = {"messages": ask("Hi"), "ignore_eos": True, "stream": True}
"""In a context of LONG, it outlasts any test."""
LONG = 1 << 18


def schema(body, **options):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": body, **options}}
    }


def official(client, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{client.port}/v1", api_key=key, max_retries=0)


def wait_for(client, **levels):
    deadline = time.monotonic() + 120
    while not levels.items() <= (metrics := client.metrics()).items():
        assert time.monotonic() < deadline, metrics
        time.sleep(0.01)


def dictate(monkeypatch, path, text):
    """Make the model all but certain of `text` as each reply, and of its end. A grammar still has its say."""
    tokenizer, take = Tokenizer(open_gguf(path)), Generation.take
    tokens = tokenizer.encode(text, add_bos=False)

    def dictated(generation, logits):
        logits = np.zeros_like(logits)
        logits[[*tokens[generation.chosen :], tokenizer.eos_id][0]] = 100
        take(generation, logits)

    monkeypatch.setattr(Generation, "take", dictated)
