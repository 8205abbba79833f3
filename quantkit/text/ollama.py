"""What Ollama's Gemma 3 files leave to Ollama itself: they state no chat template, and no rule for spaces."""

from quantkit.format import GGUFFile

_MARKS = (
    "tokenizer.ggml.add_padding_token",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "gemma3.rope.local.freq_base",
)
# Gemma has no turn for the system, whose text opens the one that follows.
GEMMA_TEMPLATE = r"""
{%- set state = namespace(system='') %}
{{- bos_token }}
{%- for message in messages %}
    {%- set text %}
        {%- if message.content is string %}{{ message.content | trim }}
        {%- else %}
            {%- for part in message.content or [] %}
                {{- '<start_of_image>' if part.type == 'image' else part.text | trim }}
            {%- endfor %}
        {%- endif %}
    {%- endset %}
    {%- if message.role == 'system' and not loop.last %}
        {%- set state.system = state.system + text + '\n\n' %}
    {%- else %}
        {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else 'user') + '\n' }}
        {{- state.system + text + '<end_of_turn>\n' }}
        {%- set state.system = '' %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def is_ollamas_gemma(file: GGUFFile) -> bool:
    return file.architecture == "gemma3" and any(key in file.metadata for key in _MARKS)
