"""What a template writes is allowed by the grammar and parsed back: for ours, and for the publishers'."""

import os
import re
from pathlib import Path

import pytest

from tests.serve.replies import QUESTION, STYLES, Speaker, calling, vocabulary_for

PROPERTIES = {
    "count": {"type": "integer", "description": "A"},
    "text": {"type": "string", "description": "B"},
    "maybe": {"type": ["string", "null"]},
    "ratio": {"type": "number", "description": "D"},
    "tree": {"type": "object", "description": "E"},
    "yes": {"type": "boolean", "description": "F"},
    "unit": {"$ref": "#/$defs/Unit"},
    "units": {
        "anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Unit"}}, {"type": "null"}],
        "default": None,
    },
    "anything": {},
    "list": {"type": "array"},
}
TOOLS = {
    "write": {
        "type": "object",
        "properties": PROPERTIES,
        "required": ["text"],
        "$defs": {"Unit": {"enum": ["m", "ft"]}},
    },
    "write_more": {"type": "object", "properties": {}},
}
ARGUMENTS = {
    "yes": True,
    "text": ' It\'s "Zü" 🦙 {\n  <b class="x">a &amp; b</b>\n',
    "maybe": None,
    "tree": {"list": [1, None, False, 'a "b"', {"k": []}], "two words": {}},
    "units": ["m"],
    "unit": "ft",
    "ratio": -2.5e-07,
    "count": 2**60 + 1,
}
CALLS = [("write", ARGUMENTS), ("write_more", {})]
THOUGHT, TEXT = 'Say {"a": 1}, or </b>?', "It is <i>two</i>.\n\n[1] {x}"

# Of architectures that run.
PUBLISHED = """
    Apriel-1.6-15b-Thinker-fixed Bielik-11B-v3.0-Instruct GLM-4.6 GLM-4.7-Flash GigaChat3-10B-A1.8B
    GigaChat3.1-10B-A1.8B HuggingFaceTB-SmolLM3-3B Kimi-K2-Instruct Kimi-K2-Thinking LFM2-8B-A1B LFM2.5-8B-A1B
    LFM2.5-Instruct LFM2.5-VL LFM3 MiMo-VL Mistral-Small-3.2-24B-Instruct-2506
    NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 NVIDIA-Nemotron-Nano-v2 NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use
    NousResearch-Hermes-3-Llama-3.1-8B-tool_use Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B
    Qwen3-Coder Qwen3.5-4B Reka-Edge Spark2.5 deepseek-ai-DeepSeek-R1-Distill-Llama-8B
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B deepseek-ai-DeepSeek-V3.1 deepseek-ai-DeepSeek-V3.2
    deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731 fireworks-ai-llama-3-firefunction-v2
    google-gemma-2-2b-it google-gemma-4-31B-it ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0
    ibm-granite-granite-4.1 llama-cpp-deepseek-r1 llm-jp-llm-jp-4.1-8b-thinking
    meetkai-functionary-medium-v3.1 meetkai-functionary-medium-v3.2 meta-llama-Llama-3.1-8B-Instruct
    meta-llama-Llama-3.2-3B-Instruct meta-llama-Llama-3.3-70B-Instruct microsoft-Phi-3.5-mini-instruct
    mistralai-Ministral-3-14B-Reasoning-2512 mistralai-Mistral-Nemo-Instruct-2407 moonshotai-Kimi-K2
    muse-glimmer openai-gpt-oss-120b openbmb-MiniCPM5-1B poolside-Laguna-S-2.1 poolside-Laguna-XS-2.1
    poolside-Laguna-XS.2 unsloth-Apriel-1.5 unsloth-mistral-Devstral-Small-2507 upstage-Solar-Open-100B
""".split()  # noqa: SIM905
TURN_ENDS = {"Laguna": "</assistant>", "Nano-v2": "<SPECIAL_12>", "Reka": "<sep>"}
UNWRITTEN_TOKENS = {"LFM2": ["<|tool_call_start|>", "<|tool_call_end|>"], "Solar": ["<|flush|>"]}
ONLY_LAST_REASONING = ("Apriel-1.6-15b-Thinker-fixed", "llm-jp-llm-jp-4.1-8b-thinking")
VOCABULARIES = {"google-gemma-4-31B-it": "gemma-4", "Qwen3.5-4B": "qwen35"}


def reply_of(speaker, message, tools):
    """What the model would write after the prompt, and the reasoning in it."""
    prompt, text = (
        speaker.render(messages, tools, opens_reply).rpartition(QUESTION["content"])[2]
        for messages, opens_reply in (([QUESTION], True), ([QUESTION, message], False))
    )
    start, end = speaker.style.sections.think_start, speaker.style.sections.think_end
    if start and prompt.rstrip().endswith(start):
        text = text.removeprefix(prompt.rpartition(start)[0].rstrip()).lstrip().removeprefix(start)
        if THOUGHT not in text:  # many leave it out of a history
            text = THOUGHT + end + text.removeprefix(end)
    else:
        assert text.startswith(prompt.rstrip())
        text = text.removeprefix(prompt if text.startswith(prompt) else prompt.rstrip())
    for stop in speaker.tokenizer.stop_ids:
        text = text.partition(speaker.tokenizer.vocabulary.tokens[stop])[0]
    return text, THOUGHT if THOUGHT in text else ""


def check(speaker):
    """Gives whether there was reasoning, and how many calls."""
    calls = CALLS[: 1 if speaker.style.history.takes_one_call else 2]
    auto, required = speaker.listener(TOOLS), speaker.listener(TOOLS, must_call=True)
    reply, thought = reply_of(speaker, calling(calls, reasoning_content=THOUGHT), TOOLS)
    assert auto(reply) == required(reply) == (thought, "", calls), reply
    assert speaker.listener({"write_more": TOOLS["write_more"]}, must_call=True)(reply) is None
    assert (speaker.listener(TOOLS, must_call=True, parallel=False)(reply) is None) == (len(calls) == 2)

    for text, answer in ((TEXT, None), ('{"a": "<tool_call>"}', {"type": "object"})):
        for tools in (TOOLS, {}):
            reply, own = reply_of(
                speaker, {"role": "assistant", "content": text, "reasoning_content": THOUGHT}, tools
            )
            reasoning, said, none = speaker.listener(tools, answer)(reply.rstrip()) or pytest.fail(reply)
            assert (reasoning, said.strip(), none) == (own, text, []), reply
        assert required(reply) is None

    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "name": CALLS[n][0], "content": f"Got {n}."}
        for n in (0, 1)
    ]
    prompt = speaker.render(
        [QUESTION, calling(CALLS, content="Wait.", reasoning_content=THOUGHT), *results], TOOLS
    )
    history = prompt.rpartition(QUESTION["content"])[2]
    assert all(part in history for part in (str(2**60 + 1), "write_more", "Got 0.", "Got 1.")), history
    assert "Does it." in prompt
    return THOUGHT in history, len(calls)


@pytest.mark.parametrize("style", STYLES)
def test_each_format(speaker, style):
    assert check(speaker(style)) == (len(STYLES[style]) > 4, 1 if STYLES[style][2] is None else 2)


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_template(name, tmp_path):
    if not (folder := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS does not name the models folder of llama.cpp's source")
    source = (Path(folder) / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    more, eot = (
        next((own for part, own in table.items() if part in name), None)
        for table in (UNWRITTEN_TOKENS, TURN_ENDS)
    )
    if name in VOCABULARIES:
        path = Path(folder) / f"ggml-vocab-{VOCABULARIES[name]}.gguf"
    else:
        path = vocabulary_for(tmp_path / "v.gguf", source, more or (), eot)
    keeps_reasoning, _ = check(Speaker(path, source))
    if name not in ONLY_LAST_REASONING:
        assert keeps_reasoning == bool(
            re.search(r"""[.'"](reasoning_content|thinking|reasoning)\b(?!_)""", source)
        )
