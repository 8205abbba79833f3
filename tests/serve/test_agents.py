"""What coding agents and chat apps send, and their users cannot change."""

import json

import pytest

from bench.server import chunks_of
from tests.runtime.common import ask
from tests.serve.common import AGENTIC, CHAT, HELLO, dictate, official
from tests.serve.replies import Speaker, calling, vocabulary_for
from tests.serve.test_call_formats import reply_of

RULES = {"role": "system", "content": "Rules"}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "Begin"'},
}
NOTES = {
    "type": "namespace",
    "name": "mcp__notes__",
    "description": "My notes",
    "tools": [{"type": "function", "name": "list", "parameters": {"type": "object"}}],
}
CALLS = [
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    for name, arguments in (("apply_patch", {"input": 'Begin\n"a"'}), ("mcp__notes__list", {}))
]


def said(role, text):
    return {"role": role, "content": text}


def test_codexs_custom_tools_and_namespaces(start, tiny, monkeypatch, last_prompt):
    dictate(monkeypatch, tiny, "\n".join(CALLS))
    request = {"model": "any", "tools": [PATCH, NOTES, {"type": "web_search"}]}
    with official(start(context=2048, template=AGENTIC)) as api:
        with api.responses.stream(**request, input="Hi") as stream:
            deltas = [one.delta for one in stream if one.type == "response.custom_tool_call_input.delta"]
            patch, listing = stream.get_final_response().output
        assert (patch.type, [patch.input], deltas) == ("custom_tool_call", deltas, ['Begin\n"a"'])
        assert (listing.namespace, listing.name) == ("mcp__notes__", "list")
        assert all(text in last_prompt() for text in ("My notes", 'start: \\"Begin'))

        history = [
            *({"type": "additional_tools", "tools": [NOTES]}, *ask("Hi"), {"type": "web_search_call"}),
            *(patch.to_dict(), listing.to_dict(warnings=False)),
            {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
        ]
        only = {"type": "allowed_tools", "mode": "required", "tools": [NOTES]}
        reply = api.responses.create(input=history, tools=[PATCH], tool_choice=only, max_output_tokens=160)
        assert "".join(CALLS) + "<|im_end|><|im_start|>tool apply_patch\nDone" in last_prompt()
        assert (reply.output[0].name, reply.tools[0].to_dict()) == ("list", PATCH)


def test_a_reply_that_needs_a_vendors_tool_is_refused(start):
    client, own = start(template=AGENTIC), {"name": "f", "input_schema": {"type": "object"}}
    search, bash = ({"type": f"{name}_20250305", "name": name} for name in ("web_search", "bash"))
    for tools, choice, status in [
        ([search], "auto", 400),
        ([search], "none", 200),
        ([search, own], "auto", 200),
        ([bash, own], "auto", 400),
    ]:
        got, reply = client.ask("/v1/messages", HELLO | {"tools": tools, "tool_choice": {"type": choice}})
        assert (got, tools[0]["type"] in str(reply)) == (status, status == 400)
    history = [*ask("Hi"), said("assistant", [{"type": "server_tool_use"}, {"type": "text", "text": "So"}])]
    assert client.ask("/v1/messages", HELLO | {"messages": history})[0] == 200


@pytest.mark.parametrize("style", ["glm", "gpt-oss"])
def test_a_tools_name_may_have_a_slash(speaker, style):
    tools, calls = {"notes": {}, "notes/list": {}}, [("notes/list", {})]
    reply, _ = reply_of(speaker(style), calling(calls), tools)
    assert speaker(style).listener(tools)(reply) == ("", "", calls)


@pytest.mark.parametrize(
    ("guard", "want"),
    [
        ("", "s:A|s:B|a:C|u:D|u:E|s:F|a:|t:G|u:H|"),
        (
            "{% if m.role == 'system' and loop.index0 %}{% continue %}{% endif %}",
            "s:AB|a:C|u:D|u:E|u:F|a:|t:G|u:H|",
        ),
        (
            "{% if m.role == 'system' and messages[loop.index:] | selectattr('role', 'eq', m.role) | list %}"
            "{% continue %}{% endif %}",
            "s:AB|a:C|u:D|u:E|u:F|a:|t:G|u:H|",
        ),
        (
            "{% if m.role == 'system' or loop.index0 and m.role == loop.previtem.role %}"
            "{{ raise_exception('No') }}{% endif %}",
            "u:AB|a:C|u:DEF|a:|t:GH|",
        ),
        (
            "{% if loop.index0 and m.role in ('system', loop.previtem.role) %}"
            "{{ raise_exception('No') }}{% endif %}",
            "s:AB|u:|a:C|u:DEF|a:|t:GH|",
        ),
    ],
    ids=["any-order", "drops-later-rules", "keeps-last-rules", "no-system", "alternates"],
)
def test_roles_in_an_order_that_the_template_does_not_take(tmp_path, guard, want):
    source = (
        "{{ tools | tojson }}#{% for m in messages %}" + guard + "{{ m.role[0] }}:{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}|{% endfor %}"
    )
    roles = ("system", "system", "assistant", "user", "user", "system")
    messages = [*map(said, roles, "ABCDEF"), calling([("f", {})]), said("tool", "G"), said("user", "H")]
    text = Speaker(vocabulary_for(tmp_path / "v.gguf", source), source).render(messages, {})
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    assert text.partition("#")[2].replace("\n\n", "").replace(call, "") == want


def test_reasoning_ends_at_its_budget(start, tiny, monkeypatch):
    def reply(**fields):
        status, answer = client.ask(CHAT, {"messages": ask("Hi"), "max_tokens": 40, **fields})
        assert status == 200, answer
        message = answer["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"][:1]

    dictate(monkeypatch, tiny, "<think>" + "é" * 50)  # two tokens each
    client = start(template=AGENTIC.replace("not enable_thinking", "false"), defaults={"reasoning_budget": 2})
    assert reply()[0] == "é"
    assert reply(reasoning_budget_tokens=3, reasoning_budget_message=" So:")[0] == "éé So:"
    assert reply(thinking={"type": "enabled", "budget_tokens": 6}, json_schema={"const": 7}) == ("ééé", "7")
    assert reply(reasoning_effort="none")[0] == ""  # though this template cannot turn it off
    assert reply(reasoning={"max_tokens": 99})[1] == ""
    assert client.ask("/completion", {"prompt": "a", "reasoning_budget_tokens": 3})[0] == 400


def test_a_long_chat_loses_its_oldest_turns_where_the_dialect_says_so(start, last_prompt, caplog):
    client = start(context=256)
    turns = [said(role, f"{number}" * 20) for number in range(9) for role in ("user", "assistant")]
    chat = {"messages": [RULES, *turns, *ask("Hi")], "stream": False, "n_predict": 1}
    listed = {"input": chat["messages"], "max_output_tokens": 1}
    for path, body in (("/api/chat", chat), ("/v1/responses", listed | {"truncation": "auto"})):
        assert client.ask(path, body)[0] == 200
        assert "Rules<|im_end|>\n<|im_start|>user\n555" in last_prompt()
    assert "oldest 10 message(s)" in caplog.text
    for path, body in [
        (CHAT, chat),
        ("/v1/responses", listed),
        ("/api/chat", chat | {"truncate": False}),
        ("/api/chat", chat | {"options": {"num_ctx": 4096}}),
        ("/api/chat", chat | {"messages": [*turns, *ask("9" * 300)]}),
    ]:
        assert "context holds 256" in str(client.ask(path, body))


def test_switches_that_front_ends_always_send(start):
    client = start()
    body = {"prompt": "a", "n_predict": 8, "seed": 1, "top_p": 0, "post_sampling_probs": True}
    narrow, wide = (client.ask("/completion", body | {"min_keep": keep})[1]["content"] for keep in (1, 40))
    assert narrow != wide
    assert client.ask("/completion", body | {"n_probs": 2})[0] == 400
    for asked in (False, True):
        (choice,) = client.ask("/v1/completions", {"prompt": "a", "logprobs": asked})[1]["choices"]
        assert bool(choice["logprobs"]) == asked


def test_a_stream_whose_reply_cannot_be_written_says_so(start, monkeypatch):
    monkeypatch.setattr("quantkit.serve.dialects.dialect.Shape.timings", lambda *_: 1 / 0)
    with start().sent(CHAT, HELLO | {"stream": True}) as connection:
        assert list(chunks_of(connection.getresponse()))[-1]["error"]["type"] == "server_error"
