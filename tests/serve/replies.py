"""A template's grammar and parser without a model, and a small template for each way to write calls."""

import json
import re
from dataclasses import replace

from gguf import TokenType

from quantkit.format import open_gguf
from quantkit.serve.calls.grammar import lark_of
from quantkit.serve.calls.parsing import ReplyParser
from quantkit.serve.calls.style import Style
from quantkit.serve.constraint import Constraints
from quantkit.serve.grammars.schemas import Schema
from quantkit.serve.parts import merged, parts_of
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer
from tests.text.vocabularies import write_vocabulary
from tests.tiny_models import tokenizer_metadata

QUESTION = {"role": "user", "content": "What now?"}
_CONTROL = re.compile(
    r"<[|｜][^<>\s{}']*>|<\w+\|>|\[/?[A-Z_]{4,}\]|｜DSML｜|</s>|<SPECIAL_\d+>|<\w+_of_turn>"
)


def vocabulary_for(path, source, more=(), eot=None):
    """Bytes, some merges, and a control token for whatever in the template looks like one."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in tokenizer_metadata(500).items()}
    del keys["tokenizer.chat_template"]
    added = sorted({*_CONTROL.findall(source), *more, *filter(None, [eot])} - {*keys["tokens"]})
    keys["tokens"] += added
    keys["token_type"] += [int(TokenType.CONTROL)] * len(added)
    return write_vocabulary(path, keys | {"eot_token_id": eot and keys["tokens"].index(eot)})


def calling(calls, **fields):
    listed = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed, **fields}


class Speaker:
    def __init__(self, path, source):
        file = open_gguf(path)
        self.tokenizer = Tokenizer(file)
        self.template = ChatTemplate(file, self.tokenizer, source)
        self.style, self._constraints = Style(self.template, self.tokenizer), Constraints(self.tokenizer)

    def render(self, messages, tools, opens_reply=True):
        listed = [
            {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": own}}
            for name, own in tools.items()
        ]
        variables = {"messages": messages, "tools": listed}
        return self.template.fill(self.style.history.adapt(variables), opens_reply)

    def listener(self, tools, answer=None, strict=False, **fields):
        """`listener(...)(reply)` gives its reasoning, text and calls, or None if the grammar forbids it."""
        position = self.style.position(self.tokenizer.encode(self.render([QUESTION], tools)))
        schemas = {name: Schema({**own, "type": "object"}, strict) for name, own in tools.items()}
        form = replace(self.style.form(position, answer and Schema(answer), schemas), **fields)
        constraint = (lark := lark_of(form)) and self._constraints.of(lark, form.markers.ids.values())

        def listen(reply, literal=()):
            tokens = self.tokenizer.encode(reply, add_bos=False, literal=literal)
            own = constraint and constraint.copy()
            for token in tokens if own else ():
                if not own.allows(token):
                    return None
                own.accept(token)
            if own and not own.allows(self.tokenizer.eos_id):
                return None
            marks, decoder = ReplyParser(form, True).marks, self.tokenizer.stream_decoder(True)
            pieces = [marks.get(token) or decoder.push(token) for token in tokens]
            text = "".join(pieces)
            whole = _parsed(form, [text])
            assert _parsed(form, pieces) == _parsed(form, text) == whole  # by tokens, and at every cut
            return whole

        return listen


def _parsed(form, pieces):
    parser = ReplyParser(form, True)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)] + parser.feed("", is_last=True)
    parts = merged(parts_of(deltas))
    reasoning, text = (
        "".join(part.text for part in parts if part.kind == kind) for kind in ("reasoning", "text")
    )
    return reasoning, text, [(part.name, json.loads(part.text)) for part in parts if part.kind == "call"]


def each_argument(text, between=""):
    between = "{{ '" + between + "' if not loop.last }}"
    return "{% for k, v in c.function.arguments | items %}" + text + between + "{% endfor %}"


def template_of(before, call, between, after, thought="", answer="TEXT", listing="{{ tools | tojson }}"):
    """`between` is None for one call only. In the texts, capitals stand for the message's parts."""
    for word, part in {
        "NAME": "c.function.name",
        "ARGUMENTS": "c.function.arguments | tojson",
        "$ID": "c.id",
    }.items():
        call = call.replace(word, "{{ " + part + " }}")
    listed = "m.tool_calls[:1]" if between is None else "m.tool_calls"
    gap = "{{ " + repr(between or "") + " if not loop.last }}"
    calls = before + "{% for c in " + listed + " %}" + call + gap + "{% endfor %}{{ " + repr(after) + " }}"
    parts = [
        _MACRO + listing + "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}",
        "{% if m.reasoning_content %}" + thought.replace("THOUGHT", "{{ m.reasoning_content }}"),
        "{% endif %}{% if m.role != 'assistant' %}{{ m.content }}",
        "{% elif not m.tool_calls %}" + answer.replace("TEXT", "{{ m.content }}"),
        "{% else %}" + ("{{ m.content or '' }}" if answer == "TEXT" else "") + calls + "{% endif %}",
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}",
    ]
    return "".join(parts)


_MACRO = (
    "{% macro bare(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ bare(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}{% elif v is sequence %}["
    "{% for one in v %}{{ bare(one) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_OBJECT, _VALUE = '{"name": "NAME", "arguments": ARGUMENTS}', "{{ v if v is string else v | tojson }}"
_THINK, _NEXT = "<think>\nTHOUGHT\n</think>\n\n", "<|eom|><|im_start|>assistant\n"
_BEGIN, _CALL, _SEP, _END, _ENDS = (
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_LINES = each_argument("<parameter={{ k }}>\n{{ v | tojson if v is mapping else v }}\n</parameter>\n")
_PAIRS = each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
_TYPED = each_argument(
    '<｜DSML｜p name="{{ k }}" string="{{ (v is string) | tojson }}">' + _VALUE + "</｜DSML｜p>\n"
)
_CDATA = each_argument(
    "<p n=\"{{ k }}\">{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}</p>"
)
_KEYWORDS = each_argument("{{ k }}={{ '\"' + v + '\"' if v is string else v }}", ", ")
# What comes before the calls, each call, what is between two and after all; reasoning; an answer.
STYLES = {
    "hermes": ("", f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", "", _THINK),
    "qwen3-coder": ("", f"<tool_call>\n<function=NAME>\n{_LINES}</function>\n</tool_call>", "\n", "", _THINK),
    "granite": ("<|tool_call|>[", _OBJECT, ", ", "]"),
    "nemotron": ("<TOOLCALL>[", _OBJECT, ", ", "]</TOOLCALL>"),
    "llama3": ("{# <|python_tag|> #}", '{"name": "NAME", "parameters": ARGUMENTS}', None, ""),
    "mistral": ("[TOOL_CALLS][", _OBJECT[:-1] + ', "id": "$ID"}', ", ", "]"),
    "mistral-small": ("", "[TOOL_CALLS]NAME[CALL_ID]$ID[ARGS]ARGUMENTS", "", ""),
    "ministral": ("", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", "", "[THINK]THOUGHT[/THINK]"),
    "deepseek-r1": (_BEGIN, f"{_CALL}function{_SEP}NAME\n```json\nARGUMENTS\n```{_END}", "\n", _ENDS),
    "deepseek-v3.1": (_BEGIN, f"{_CALL}NAME{_SEP}ARGUMENTS{_END}", "", _ENDS),
    "deepseek-v4": (
        "<｜DSML｜calls>\n",
        f'<｜DSML｜i name="NAME">\n{_TYPED}</｜DSML｜i>',
        "\n",
        "\n</｜DSML｜calls>",
        _THINK,
    ),
    "glm": ("", f"<tool_call>NAME{_PAIRS}</tool_call>", "", "", _THINK),
    "minicpm": ("", f'<function name="NAME">{_CDATA}</function>', "\n", ""),
    "kimi": (
        "<|calls_begin|>",
        "<|one|>$ID<|tool_call_argument_begin|>ARGUMENTS<|done|>",
        "",
        "<|calls_end|>",
        _THINK,
    ),
    "lfm": ("<|tool_call_start|>[", f"NAME({_KEYWORDS})", ", ", "]<|tool_call_end|>"),
    "gemma4": (
        "",
        "<|tool_call>call:NAME{{ bare(c.function.arguments) }}<tool_call|>",
        "",
        "",
        "<|channel>thought\nTHOUGHT\n<channel|>",
    ),
    "gpt-oss": (
        *("", "to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS", None, ""),
        *(f"<|channel|>analysis<|message|>THOUGHT{_NEXT}", "<|channel|>final<|message|>TEXT"),
    ),
    "muse": (
        *("", f'to=NAME<|message|><invoke name="NAME">{_PAIRS}</invoke>', _NEXT, ""),
        *(f"to=self<|message|>THOUGHT{_NEXT}", "to=user<|message|>TEXT"),
    ),
    "unheard-of": ("<go>", "run NAME with ARGUMENTS", " and ", "<stop>", "<hmm>THOUGHT</hmm>"),
}
