"""Turns a request's body into the generations that answer it."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from quantkit.errors import TemplateError
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.marks import text_marks
from quantkit.runtime.generate.sampling import OPTIONS, Sampling
from quantkit.runtime.images.tokens import ImageToken
from quantkit.serve.bodies import ChatBody, Completing, TextBody
from quantkit.serve.calls.form import Form
from quantkit.serve.calls.grammar import lark_of
from quantkit.serve.calls.parsing import ReplyParser
from quantkit.serve.chats import Chats, Conversation
from quantkit.serve.config import Config
from quantkit.serve.constraint import Constraint, Constraints
from quantkit.serve.generation import Generation, Rules
from quantkit.serve.grammars.schemas import Schema
from quantkit.serve.infill import infill_prompt
from quantkit.serve.reading import unsupported
from quantkit.serve.refusals import RequestError, too_long
from quantkit.serve.truncation import prompt_room, truncated
from quantkit.text.tokenizer import Tokenizer

_Body = TypeVar("_Body", bound=Completing)
_FORMS = {"response_format", "json_schema", "grammar"}
# A ban is finite, so that a grammar which leaves only banned tokens still has one to choose.
_MOST_BIAS = 1e30


@dataclass(frozen=True)
class Order:
    body: Completing
    generations: list[Generation]
    """`n` for each prompt."""
    service: "Service"


class Service:
    """Of one model, and safe to share between threads. A `key` is the client's API key, or empty."""

    def __init__(self, engine: Engine, config: Config, name: str = "") -> None:
        self.engine, self.config, self.name = engine, config, name
        self.tokenizer, self.sampling = Tokenizer(engine.file), Sampling.of_file(engine.file)
        self.context = engine.context
        self._constraints = Constraints(self.tokenizer)
        self.chats: Chats | str
        """Or why there are none."""
        try:
            self.chats = Chats(engine, self.tokenizer, config)
        except TemplateError as error:
            if config.template:
                raise
            self.chats = f"{error} /v1/completions still works, and --chat-template-file gives a template."

    def complete(self, body: TextBody, key: str = "") -> Order:
        body = self._with_defaults(body, len(body.prompt))
        if body.suffix:
            prompts = [self.infill(prompt, [body.suffix]) for prompt in body.prompt]
        else:
            prompts = [self._tokens(prompt) for prompt in body.prompt]
        rules = replace(self._rules(body, key), echo=body.echo, continuing=True)
        constraint = self._constraint(body, form := Form(answer=_answer(body)))
        return self._order(body, [self._checked(one, "prompt") for one in prompts], rules, form, constraint)

    def chat(self, body: ChatBody, key: str = "", earlier: Sequence[int] = ()) -> Order:
        """The prompt comes after the `earlier` tokens."""
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        body = self._with_defaults(body, 1)
        # A client that counts on a larger context is told that there is none, and loses no message.
        if body.truncation == "auto" and min(body.num_ctx, self.engine.trained_context) <= self.context:
            room = prompt_room(self.context, body.max_tokens)
            body = truncated(body, room, lambda shorter: self.conversation(shorter).encode())
        conversation, rules = self.conversation(body), self._rules(body, key)
        prompt = conversation.encode()
        if earlier:
            prompt = [*earlier, *prompt[prompt[:1] == [self.tokenizer.bos_id] and self.tokenizer.adds_bos :]]
        self._checked(prompt, "messages")
        marks = conversation.marks(prompt) if self.engine.caches.takes_snapshots and rules.tenant else ()
        form = self._chats().form(body, conversation, prompt, _answer(body))
        constraint = self._constraint(body, form)
        # Some templates cannot turn reasoning off, so it is closed at once.
        if (budget := 0 if body.thinks is False else body.reasoning_budget) >= 0 and form.sections.think_end:
            remark = self._tokens([body.reasoning_budget_message], is_code=True)
            end = self.tokenizer.encode(form.sections.think_end, add_bos=False)
            rules = replace(rules, reasoning_budget=budget, reasoning_end=remark + end)
        if prefill := conversation.prefill:
            rules = replace(rules, continuing=True)
            if constraint and (body.grammar or form.answer) and form.position == "answer":
                constraint.begin_with(prefill["content"])
        return self._order(body, [prompt], rules, form, constraint, marks)

    def conversation(self, body: ChatBody) -> Conversation:
        return self._chats().conversation(body)

    def infill(
        self,
        prefix: Iterable[str | int],
        suffix: Iterable[str | int],
        files: Sequence[tuple[str, str]] = (),
        room: int | None = None,
    ) -> list[int]:
        sides = (self._tokens(side, is_code=True) for side in (prefix, suffix))
        return infill_prompt(self.tokenizer, next(sides), next(sides), files, room, self.config.suffix_first)

    def _chats(self) -> Chats:
        if isinstance(self.chats, str):
            raise RequestError(self.chats, "messages")
        return self.chats

    def _tokens(self, parts: Iterable[str | int], *, is_code: bool = False) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += self.tokenizer.encode(part, not (index or is_code), parse_special=not is_code)
        return tokens

    def _with_defaults(self, body: _Body, prompts: int) -> _Body:
        if (count := body.n * prompts) > (most := self.config.places):
            raise RequestError(f"The request asks for {count:,} replies. Ask for {most} at most.", "n")
        given = body.model_fields_set
        if body.grammar or _answer(body) or getattr(body, "tools", None):
            given = given | _FORMS
        unset = type(body).model_fields.keys() - given
        return body.model_copy(update={k: v for k, v in self.config.defaults.items() if k in unset})

    def _rules(self, body: Completing, key: str) -> Rules:
        if body.adaptive_target >= 0:
            raise unsupported("adaptive_target", "quantkit lacks the adaptive-p sampler")
        options = {name: getattr(body, name) for name in OPTIONS}
        options["seed"] = None if body.seed in (-1, 2**32 - 1) else body.seed % 2**64
        is_cached = body.cache_prompt and self.config.cache_prompt
        return Rules(
            replace(self.sampling.but(options), min_keep=body.min_keep),
            self.context if body.max_tokens < 0 else body.max_tokens,
            self.tokenizer.stop_ids.union(self._known(body.stop_token_ids, "stop_token_ids")),
            body.stop,
            body.n_indent,
            body.t_max_predict_ms / 1000,
            body.presence_penalty,
            body.frequency_penalty,
            self._biases(body),
            body.alternatives,
            tenant=(key, hashlib.sha256(body.cache_salt.encode()).digest()) if is_cached else None,
        )

    def _biases(self, body: Completing) -> dict[int, float]:
        biases = defaultdict[int, float](float)
        for target, bias in body.logit_bias:
            for token in self._known(self._tokens([target], is_code=True), "logit_bias"):
                total = -math.inf if bias is False else biases[token] + bias
                biases[token] = min(max(total, -_MOST_BIAS), _MOST_BIAS)
        return biases | dict.fromkeys(self.tokenizer.stop_ids if body.ignore_eos else (), -math.inf)

    @cached_property
    def _token_count(self) -> int:
        return min(self.tokenizer.vocab_size, self.engine.architecture.vocabulary)

    def _known(self, tokens: list[int], param: str) -> list[int]:
        count = self._token_count
        if strays := [token for token in tokens if not (0 <= token < count or isinstance(token, ImageToken))]:
            raise RequestError(f"{param} has the token {strays[0]}. Use ids from 0 to {count - 1:,}.", param)
        return tokens

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise RequestError(
                "The prompt is empty, and this model has no start token. Give some text.", param
            )
        if len(prompt) > self.context:
            raise too_long(str(len(prompt)), self.context, param)
        return self._known(prompt, param)

    def _constraint(self, body: Completing, form: Form) -> Constraint | None:
        lark = lark_of(form)
        if body.grammar and lark:
            raise unsupported("grammar", "it does not go with tools or a JSON format")
        if body.ignore_eos and (body.grammar or lark):
            raise unsupported("ignore_eos", "it does not go with tools, a grammar or a JSON format")
        if body.grammar:
            return self._constraints.of_gbnf(body.grammar)
        return self._constraints.of(lark, form.markers.ids.values()) if lark else None

    def _order(
        self,
        body: Completing,
        prompts: list[list[int]],
        rules: Rules,
        form: Form,
        constraint: Constraint | None,
        marks: Sequence[int] = (),
    ) -> Order:
        if form.answer or form.must_call:  # the grammar ends it, and a cut would break its form
            rules = replace(rules, stop=())
        generations, seed = [], rules.sampling.seed
        for prompt in prompts:
            limit, places = min(rules.max_tokens, self.context + 1 - len(prompt)), marks or text_marks(prompt)
            for index in range(body.n):
                sampling = replace(rules.sampling, seed=None if seed is None else seed + (index << 64))
                own, parser = replace(rules, sampling=sampling, max_tokens=limit), self._parser(body, form)
                generations.append(
                    Generation(prompt, self.tokenizer, own, constraint and constraint.copy(), parser, places)
                )
        return Order(body, generations, self)

    def _parser(self, body: Completing, form: Form) -> ReplyParser | None:
        if not isinstance(body, ChatBody):
            return None
        asked = body.reasoning_format
        return ReplyParser(form, asked not in ("none", "raw") if asked else self.config.splits_reasoning)


def _answer(body: Completing) -> Schema | None:
    asked = body.response_format
    schema = asked.json_schema.body if asked.json_schema else asked.body
    if asked.type == "text" and schema is None:
        return None if body.json_schema is None else Schema(body.json_schema, True)
    if asked.type == "text" or (asked.type == "json_schema" and schema is None):
        raise RequestError(
            'Give response_format as {"type": "json_schema", "json_schema": {"schema": ...}}.',
            "response_format",
        )
    is_strict = asked.json_schema is None or asked.json_schema.strict
    return Schema({"type": "object"} if schema is None else schema, is_strict)
