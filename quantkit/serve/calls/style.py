"""What one chat template does with tools and reasoning."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product

from quantkit.serve.calls.form import Form, Position
from quantkit.serve.calls.formats import HERMES, CallFormat, presumed, with_other_headers, with_variants
from quantkit.serve.calls.history import History
from quantkit.serve.calls.probing import (
    EXAMPLE,
    NAMES,
    PURPOSE,
    REASONING,
    RESULT,
    TEXT,
    THOUGHT,
    Findings,
    Message,
    Probe,
    asking,
    result,
    tools,
)
from quantkit.serve.calls.turns import Turns
from quantkit.serve.grammars.patterns import Markers
from quantkit.serve.grammars.schemas import Schema
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer


class Style:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        self.history = history = History(template.source)
        probe = Probe(
            lambda variables, opens: template.fill(history.named(variables), opens),
            [vocabulary.tokens[token] for token in tokenizer.stop_ids],
        )
        history.takes_functions = "functions" in template.source and not probe.whole()
        found, listing = self._findings(probe, template.source), probe.whole()
        known, example, needs_listing = found.format, found.example, PURPOSE not in listing
        if not found.writes_calls:
            known = presumed(listing, vocabulary.ids)
            needs_listing |= not known
            history.spelled_as = known = known or HERMES
            example = known.write(EXAMPLE[:1])
        history.example = example if needs_listing else ""
        history.takes_one_call = bool(known and known.separator is None)
        history.turns = Turns.of(probe)
        history.takes_type_lists = bool(probe.whole(tools=tools(["string", "null"])))
        self._learn_of_results(probe)
        self._learn_of_reasoning(probe, found)
        after = probe.turn(history.native(asking(content=TEXT)), result()).partition(NAMES[0])[2]
        if known and known.end and TEXT in probe.to_stop(after).partition(RESULT)[0]:
            known = replace(known, text_follows=True)

        # Without channels, an answer's end matters only as a control token, which a grammar would forbid.
        sections = with_other_headers(found.sections)
        is_kept = sections.answer_start or sections.answer_end.startswith(tokenizer.special.markers)
        self.sections = sections if is_kept else replace(sections, answer_end="")
        self.format = known and with_variants(known, vocabulary.ids)
        """None if the template has one that we cannot follow."""
        self.markers = self._markers(self.format)
        self._without_calls = self._markers(None)

    def form(self, position: Position, answer: Schema | None, schemas: Mapping[str, Schema]) -> Form:
        known, markers = (self.format, self.markers) if schemas else (None, self._without_calls)
        return Form(answer, self.sections, position, format=known, tools=schemas, markers=markers)

    def _findings(self, probe: Probe, source: str) -> Findings:
        history = self.history
        thinking, tries = probe.thinking(source, history.native(asking(**REASONING))), []
        # Templates differ in what they take for no content, and in whether they encode arguments themselves.
        for history.nothing, history.takes_json_text in product(("", None), (False, True)):
            if (found := probe.formats(thinking, history.native)).format:
                return found
            tries.append(found)
        history.nothing, history.takes_json_text = "", False
        return max(tries, key=lambda one: one.writes_calls)

    def _learn_of_results(self, probe: Probe) -> None:
        history = self.history
        call: Message = (
            {"role": "assistant", "content": TEXT} if history.spelled_as else history.native(asking())
        )
        # A template that knows nothing of tools may print any role, but its model has never seen this one.
        knows_tools = not (history.spelled_as and history.example)
        history.shows_results = knows_tools and RESULT in probe.turn(call, result())
        if history.shows_results and not history.spelled_as:
            call["tool_calls"][0]["id"] = long_id = "call_" + 24 * "0"
            history.takes_short_ids = not probe.turn(call, result(long_id))
            text = probe.turn(history.native(asking(content=TEXT, **REASONING)), result())
            history.mixes_text_and_calls = NAMES[0] in text and text.find(TEXT) < text.find(RESULT)

    def _learn_of_reasoning(self, probe: Probe, found: Findings) -> None:
        history, sections = self.history, found.sections
        if not sections.think_start:
            return
        blocks = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": TEXT}]
        has_field = THOUGHT in probe.turn({"role": "assistant", "content": TEXT, **REASONING})
        inline = sections.think_start + THOUGHT + sections.think_end + TEXT
        if not has_field and inline in probe.turn({"role": "assistant", "content": blocks}):
            history.inline_reasoning = sections

    def _markers(self, known: CallFormat | None) -> Markers:
        vocabulary, text = self._tokenizer.vocabulary, "\0".join(_texts((self.sections, known)))
        ids = {one: vocabulary.ids[one] for one in self._tokenizer.special.markers if one in text}
        return Markers(ids, [one for one, token in ids.items() if vocabulary.is_hidden(token)])

    def position(self, prompt: list[int]) -> Position:
        """Where a prompt that opens a reply leaves off. One that has closed the reasoning wants none."""
        ending = self._tokenizer.decode(
            (token for token in prompt[-48:] if token >= 0), special=True
        ).rstrip()
        sections = self.sections
        if sections.think_start and ending.endswith(sections.think_start):
            return "reasoning"
        is_closed = sections.think_end and ending.endswith(sections.think_end)
        return "answer" if is_closed and not sections.answer_start else "start"


def _texts(value: object) -> list[str]:
    """All those in it, at any depth."""
    if isinstance(value, str):
        return [value]
    parts = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    return [text for part in parts for text in _texts(part)]
