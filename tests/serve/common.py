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
AGENTIC = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
)
"""A template with reasoning and tools."""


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


def dictate(monkeypatch, path, *texts):
    """Make the model all but certain of each reply and its end; the last repeats. A grammar has its say."""
    tokenizer, take, scripts = Tokenizer(open_gguf(path)), Generation.take, {}

    def dictated(generation, logits):
        if generation not in scripts:
            scripts[generation] = tokenizer.encode(texts[min(len(scripts), len(texts) - 1)], add_bos=False)
        logits = np.zeros_like(logits)
        logits[[*scripts[generation][generation.chosen :], tokenizer.eos_id][0]] = 100
        take(generation, logits)

    monkeypatch.setattr(Generation, "take", dictated)
