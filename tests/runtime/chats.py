"""Chats with a hybrid whose template, like Qwen3.5's, keeps no reasoning from before the last question."""

from tests.tiny_models import CASES

THINKING = (
    "{% set last = namespace(question=0) %}"
    "{% for message in messages %}"
    "{% if message.role == 'user' %}{% set last.question = loop.index %}{% endif %}"
    "{% endfor %}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.role != 'assistant' %}{{ message.content }}"
    "{% elif loop.index > last.question %}{{ '<think>\n' + message.content }}"
    "{% else %}{{ message.content.split('</think>')[-1] }}{% endif %}"
    "{{ '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n<think>\n' }}{% endif %}"
)
SYSTEM = {"role": "system", "content": "be brief and kind, " * 12}


def write_thinker(path, case):
    return (
        CASES[case].but({"context_length": 4096}).write(path, metadata={"tokenizer.chat_template": THINKING})
    )


def question(number):
    """Their lengths differ, so that they end at many places in a page."""
    return {"role": "user", "content": f"{number}: " + "why is the sky blue? " * 6 + "?" * 7 * number}


def after_last_question(template, messages):
    """Its position."""
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    return len(template.encode(messages[: last + 1], False))
