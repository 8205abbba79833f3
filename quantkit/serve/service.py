"""Turns a request's body into the generations that answer it."""

import hashlib
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from quantkit.errors import TemplateError
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.marks import chat_marks, text_marks
from quantkit.runtime.generate.sampling import OPTIONS, Sampling
from quantkit.serve.bodies import ChatBody, Completing, ResponseFormat, TextBody, Tool
from quantkit.serve.call_formats import FORMATS
from quantkit.serve.config import Config
from quantkit.serve.constraint import Constraints
from quantkit.serve.generation import Generation, Rules
from quantkit.serve.grammar import THINK, THINK_END, Form, lark_of
from quantkit.serve.parsing import ReplyParser
from quantkit.serve.refusals import RequestError, too_long
from quantkit.serve.schemas import Schema
from quantkit.serve.tool_support import ToolSupport
from quantkit.text.chat import ChatTemplate
from quantkit.text.tokenizer import Tokenizer

_Body = TypeVar("_Body", bound=Completing)
_TEXT_TOKENS = 16  # OpenAI's default for a completion


@dataclass(frozen=True)
class Order:
    body: Completing
    generations: list[Generation]
    """`n` for each prompt."""
    form: Form
    has_scores: bool


class Service:
    """Safe to share between threads. A `key` is the client's API key, or empty."""

    def __init__(self, engine: Engine, config: Config) -> None:
        self._engine, self._config, self._lock = engine, config, threading.Lock()
        self.tokenizer, self._sampling = Tokenizer(engine.file), Sampling.of_file(engine.file)
        self.context = engine.context
        markers = self.tokenizer.special.markers
        used = {marker for known in FORMATS.values() for marker in known.markers(markers)}
        self._constraints = Constraints(self.tokenizer, used)
        self.template: ChatTemplate | str
        """Or why there is none, which stops only chat."""
        try:
            self.template = ChatTemplate(engine.file, self.tokenizer, config.template)
        except TemplateError as error:
            if config.template:
                raise
            self.template = f"{error} /v1/completions still works, and --chat-template-file gives a template."

    def complete(self, body: TextBody, key: str = "") -> Order:
        if "max_tokens" not in body.model_fields_set and "max_tokens" not in self._config.defaults:
            body = body.model_copy(update={"max_tokens": _TEXT_TOKENS})
        body = self._with_defaults(body, len(body.prompt))
        prompts = [
            self._checked(self.tokenizer.encode(one) if isinstance(one, str) else one, "prompt")
            for one in body.prompt
        ]
        rules = replace(self._rules(body, key), alternatives=body.logprobs, echo=body.echo, continuing=True)
        return self._order(body, prompts, rules, Form(answer=_answer(body.response_format)))

    def chat(self, body: ChatBody, key: str = "") -> Order:
        if isinstance(template := self.template, str):
            raise RequestError(template, "messages")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs. Set that to true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            body = body.model_copy(update={"max_tokens": body.max_completion_tokens})
        body = self._with_defaults(body, 1)
        rules = replace(self._rules(body, key), alternatives=body.top_logprobs if body.logprobs else None)
        tools, messages = _callable_tools(body), _messages(body)
        support = None
        if tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
            support, template = self._known_tool_support(), template.for_tools
        variables = self._variables(body, template)
        if tools:
            variables["tools"] = [tool.model_dump(exclude={"function": {"strict"}}) for tool in body.tools]
        encode = partial(template.encode, variables=variables, adapt=support.adapt if support else dict)
        prompt = self._checked(encode(messages), "messages")
        is_marked = self._engine.caches.takes_snapshots and rules.tenant
        marks = chat_marks(prompt, messages, encode) if is_marked else ()
        form = Form(
            self._reasoning(prompt, template),
            _answer(body.response_format),
            support.format if support else None,
            tools,
            must_call=body.tool_choice not in ("auto", "none"),
            parallel=body.parallel_tool_calls and not isinstance(body.tool_choice, Tool),
        )
        return self._order(body, [prompt], rules, form, marks)

    def _with_defaults(self, body: _Body, prompts: int) -> _Body:
        if (count := body.n * prompts) > (most := self._config.slots + self._config.max_queue):
            raise RequestError(f"The request asks for {count:,} replies. Ask for {most} at most.", "n")
        given = body.model_fields_set
        return body.model_copy(update={k: v for k, v in self._config.defaults.items() if k not in given})

    def _rules(self, body: Completing, key: str) -> Rules:
        options = {name: getattr(body, name, None) for name in OPTIONS}
        options["seed"] = None if body.seed == -1 else body.seed % 2**64
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_tokens(list(bias), "logit_bias")
        if body.ignore_eos:
            bias |= dict.fromkeys(self.tokenizer.stop_ids, -math.inf)
        limit = self.context if body.max_tokens < 0 else body.max_tokens
        penalties = body.presence_penalty, body.frequency_penalty
        is_cached = body.cache_prompt and self._config.cache_prompt
        tenant = (key, hashlib.sha256(body.cache_salt.encode()).digest()) if is_cached else None
        return Rules(self._sampling.but(options), limit, body.stop, *penalties, bias, tenant=tenant)

    def _check_tokens(self, tokens: list[int], param: str) -> None:
        count = min(self.tokenizer.vocab_size, self._engine.architecture.vocabulary)
        if strays := [token for token in tokens if not 0 <= token < count]:
            raise RequestError(f"{param} has the token {strays[0]}. Use ids from 0 to {count - 1:,}.", param)

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise RequestError(
                "The prompt is empty, and this model has no start token. Give some text.", param
            )
        if len(prompt) > self.context:
            raise too_long(str(len(prompt)), self.context, param)
        self._check_tokens(prompt, param)
        return prompt

    def _order(
        self, body: Completing, prompts: list[list[int]], rules: Rules, form: Form, marks: Sequence[int] = ()
    ) -> Order:
        constraint = self._constraints.of(lark) if (lark := lark_of(form)) else None
        if constraint and body.ignore_eos:
            raise RequestError(
                "ignore_eos does not go with tools or a JSON format. Leave it out.", "ignore_eos"
            )
        if (
            form.answer or form.must_call
        ):  # the grammar ends it, and a reply that was cut would break its form
            rules = replace(rules, stop=())
        generations, seed = [], rules.sampling.seed
        for prompt in prompts:
            for index in range(body.n):
                sampling = replace(rules.sampling, seed=None if seed is None else seed + (index << 64))
                own = replace(
                    rules, sampling=sampling, max_tokens=min(rules.max_tokens, self.context + 1 - len(prompt))
                )
                parser = ReplyParser(form, self._config.splits_reasoning) if form.tools else None
                generations.append(
                    Generation(
                        prompt,
                        self.tokenizer,
                        own,
                        constraint and constraint.copy(),
                        parser,
                        marks or text_marks(prompt),
                    )
                )
        return Order(body, generations, form, rules.alternatives is not None)

    def _variables(self, body: ChatBody, template: ChatTemplate) -> dict[str, Any]:
        variables = {**self._config.template_variables, **body.chat_template_kwargs}
        if taken := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise RequestError(
                f"chat_template_kwargs cannot set {min(taken)}. Leave it out.", "chat_template_kwargs"
            )
        if (effort := body.reasoning_effort) is None:
            return variables
        meanings = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if read := {name: value for name, value in meanings.items() if name in template.source}:
            return variables | read
        if effort != "none" or THINK in template.source:
            raise RequestError(
                "This model's template has no reasoning_effort. Leave it out.", "reasoning_effort"
            )
        return variables

    def _reasoning(self, prompt: list[int], template: ChatTemplate) -> Literal["none", "possible", "begun"]:
        ending = self.tokenizer.decode(prompt[-16:], special=True).rstrip()
        if ending.endswith(THINK):
            return "begun"
        return "possible" if THINK_END in template.source and not ending.endswith(THINK_END) else "none"

    @cached_property
    def _tool_support(self) -> ToolSupport:
        assert isinstance(self.template, ChatTemplate)
        return ToolSupport(self.template.for_tools)

    def _known_tool_support(self) -> ToolSupport:
        with self._lock:
            if self._tool_support.format:
                return self._tool_support
        raise RequestError(
            f"This model's template writes tool calls in none of the known forms ({', '.join(FORMATS)}). "
            "Leave tools out, or start the server with another template (--chat-template-file).",
            "tools",
        )


def _messages(body: ChatBody) -> list[dict[str, Any]]:
    return [
        message.model_dump(exclude=None if message.tool_calls else {"tool_calls"})
        | {"role": "system" if message.role == "developer" else message.role}
        for message in body.messages
    ]


def _callable_tools(body: ChatBody) -> dict[str, Schema]:
    functions = [tool.function for tool in body.tools]
    tools = {one.name: Schema({**one.parameters, "type": "object"}, one.strict) for one in functions}
    if len(tools) < len(functions):
        raise RequestError("Two tools have the same name. Give each its own.", "tools")
    if any(one.parameters.get("type", "object") != "object" for one in functions):
        raise RequestError('The parameters of a tool must have the type "object".', "tools")
    if isinstance(body.tool_choice, Tool):
        if (name := body.tool_choice.function.name) not in tools:
            raise RequestError(f"tool_choice names {name}, which is not among the tools.", "tool_choice")
        return {name: tools[name]}
    if body.tool_choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools. Give some.", "tool_choice")
    return {} if body.tool_choice == "none" else tools


def _answer(asked: ResponseFormat) -> Schema | None:
    schema = asked.json_schema.body if asked.json_schema else asked.body
    if asked.type == "text" and schema is None:
        return None
    if asked.type == "text" or (asked.type == "json_schema" and schema is None):
        raise RequestError(
            'Give response_format as {"type": "json_schema", "json_schema": {"schema": ...}}.',
            "response_format",
        )
    is_strict = asked.json_schema is None or asked.json_schema.strict
    return Schema({"type": "object"} if schema is None else schema, is_strict)
