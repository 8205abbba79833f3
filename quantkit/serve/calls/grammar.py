"""The grammar of a chat reply: reasoning, then an answer or tool calls."""

from functools import cached_property

from quantkit.serve.calls.form import Form
from quantkit.serve.calls.formats import TAG, CallFormat, Tags
from quantkit.serve.calls.tag_rules import TagRules
from quantkit.serve.grammars.json_rules import JsonRules
from quantkit.serve.grammars.patterns import NAME
from quantkit.serve.grammars.rules import ANY, NOTHING, SPACE, Rules, choice
from quantkit.serve.grammars.schemas import check_limits


def lark_of(form: Form) -> str | None:
    """None if it may be anything."""
    if not (form.tools or form.answer):
        return None
    check_limits([*form.tools.values(), *filter(None, [form.answer])])
    grammar = _Grammar(form)
    start = grammar.channels() if form.sections.answer_start else grammar.plain()
    return "\n".join([f"start: {start}", *filter(None, grammar.rules.lines)])


class _Grammar:
    def __init__(self, form: Form) -> None:
        self._form, self.rules = form, Rules(form.markers)
        self._calls = _Calls(form, form.format, self.rules) if form.format else None
        end = form.sections.answer_end
        first = tag[0] if (tag := TAG.match(end)) else end  # the rest is the next channel's header
        self._ending = f"({self.rules.sequence(first)} {SPACE})?" if end else ""

    def plain(self) -> str:
        form, rules, start = self._form, self.rules, self._form.sections.think_start
        if form.position == "reasoning":
            return self._from_reasoning(ANY)
        if form.position == "answer" or not start:
            return self._body(ANY)
        if not form.is_free or form.markers.has_token(start):
            return f"{SPACE} {rules.sequence(start)} {self._from_reasoning(ANY)} | {self._body(ANY)}"
        # Free text would swallow the start, so that is one lexeme with the reasoning, and is no answer.
        begun = rf"/\s*{form.markers.regex(start)}/ ANY"
        return f"{self._from_reasoning(begun)} | {self._body(f'ANY & ~({begun})')}"

    def _from_reasoning(self, text: str) -> str:
        form, gap = self._form, "" if self._form.is_free else SPACE
        choices = [f"{self.rules.until(form.sections.think_end, text)} {gap} {self._body(ANY)}"]
        if self._calls and form.call_in_reasoning:
            choices.append(self._calls.in_reasoning(text))
        return choice(choices)

    def _body(self, text: str) -> str:
        choices = [] if self._form.must_call else [self._answer(text)]
        if self._calls:
            choices.append(
                self._calls.after(text) if self._form.is_free else f"{SPACE} {self._calls.at_once}"
            )
        return f"{choice(choices)} {self._ending}"

    def channels(self) -> str:
        form, rules, sections = self._form, self.rules, self._form.sections
        header = f"{SPACE} {rules.sequence(sections.answer_start)}"
        thought = rules.until(sections.think_end) if sections.think_end else ""
        said = rules.until(sections.answer_end) if sections.answer_end and form.is_free else ""
        earlier = [f"{SPACE} {rules.sequence(sections.think_start)} {thought}"] if thought else []
        earlier += [f"{header} {said}"] if said else []
        answer = f"{'' if form.is_free else SPACE} {self._answer(ANY)} {self._ending}"
        last = [] if form.must_call else [f"{header} {answer}"]
        last += [f"{SPACE} {self._calls.at_once}"] if self._calls else []
        whole = rules.define(f"{choice(earlier or [NOTHING])}* {choice(last)}")
        if form.position == "answer" and form.must_call:
            return f"{rules.until(sections.answer_end)} {whole}" if sections.answer_end else whole
        if form.position == "answer":
            return f"{answer} | {said} {whole}" if said else answer
        return f"{thought} {whole}" if form.position == "reasoning" else whole

    def _answer(self, text: str) -> str:
        return self._json or self.rules.define(text, "TEXT") + "?"

    @cached_property
    def _json(self) -> str:
        answer = self._form.answer
        return JsonRules(self.rules, answer, ordered=True).whole() if answer else ""


class _Calls:
    """Each way to begin them gives a rule that goes on to their end."""

    def __init__(self, form: Form, known: CallFormat, rules: Rules) -> None:
        self._form, self._known, self._rules = form, known, rules
        kind, sequence = known.arguments, rules.sequence
        arguments = {
            name: rules.define(
                (
                    TagRules(rules, one, kind) if isinstance(kind, Tags) else JsonRules(rules, one, kind)
                ).whole()
            )
            for name, one in form.tools.items()
        }
        self._bodies = {
            name: f"{SPACE} {own} {self._then(known.tail, name)}" for name, own in arguments.items()
        }
        calls = [f"{sequence(known.head, name)} {body}" for name, body in self._bodies.items()]
        if known.name_last:
            head, tail = known.name_last
            calls += [
                f"{sequence(head)} {SPACE} {own} {self._then(tail, name)}" for name, own in arguments.items()
            ]
        self._call = rules.define(" | ".join(calls))
        more = ""
        if known.separator is not None and form.parallel:
            more = f"({self._then(known.separator)} {SPACE} {self._call})*"
        text = ANY if known.text_follows and form.is_free else SPACE
        self._rest = rules.define(f"{more} {self._then(known.end)} {text}")
        self._opened = f"{self._then(known.start)} {SPACE} {self._call} {self._rest}"

    def _then(self, pattern: str, name: str = "") -> str:
        """With no more room for white space than `spaced` gives the parser."""
        return pattern and f"{SPACE} {self._rules.sequence(pattern, name)}"

    @property
    def at_once(self) -> str:
        choices = [f"{self._rules.sequence(opener)} {self._opened}" for opener in self._known.openers]
        return choice([*choices, f"{self._call} {self._rest}"] if self._known.bare else choices)

    def after(self, text: str) -> str:
        until, known = self._rules.until, self._known
        choices = [f"{until(opener, text)} {self._opened}" for opener in known.openers]
        if known.bare:
            choices += [
                f"{until(known.head, text, name)} {body} {self._rest}" for name, body in self._bodies.items()
            ]
        return choice(choices)

    def in_reasoning(self, text: str) -> str:
        trigger, known, rules = self._form.call_in_reasoning, self._known, self._rules
        if trigger == known.openers[0]:
            return f"{rules.until(trigger, text)} {self._opened}"
        from_name = known.head[known.head.index(NAME) :]
        calls = [f"{rules.sequence(from_name, name)} {body}" for name, body in self._bodies.items()]
        return f"{rules.until(trigger, text)} {choice(calls)} {self._rest}"
