"""What a client can ask for. Every dialect is translated to one of these bodies.

Their fields are those of OpenAI's completions, with llama-server's additions.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from quantkit.serve.messages import Message, Tool, Tools, functions_among, listed
from quantkit.serve.reading import Json, Lenient

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_AMOUNT = r"(\d{1,20}(?:\.\d{1,20})?)"
_UNIT = r"([nuµm]?s|m|h)"
_TEXT_ONLY = "replies are text"
_BUDGETS = ("reasoning_budget_tokens", "thinking_budget_tokens")
_FORMATS = "grammar and json_schema are the ways to constrain a reply"


def _seconds(value: Any) -> Any:
    """From a duration as Go writes it, such as 1h30m."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(rf"-?(?:{_AMOUNT}|(?:{_AMOUNT}{_UNIT}){{1,6}})", value):
        raise ValueError("give seconds, or a duration such as 5m")
    total = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(f"{_AMOUNT}{_UNIT}?", value))
    return -total if value.startswith("-") else total


def _stops(value: Any) -> Any:
    return (
        [one for one in value if one not in ("", None)] if isinstance(value := listed(value), list) else value
    )


def _biases(value: Any) -> Any:
    if isinstance(value, dict):
        return [(int(k) if re.fullmatch("-?[0-9]{1,9}", k) else k, bias) for k, bias in value.items()]
    return (
        [tuple(one) if isinstance(one, list) else one for one in value] if isinstance(value, list) else value
    )


def _prompts(value: Any) -> Any:
    """Each is a list of texts and token ids."""
    is_one = not isinstance(value, list) or any(isinstance(part, int) for part in value)
    return [listed(one) for one in ([value] if is_one else value)]


def either(*names: str, default: Any = None, **limits: Any) -> Any:
    """A field with several spellings. The first that is given counts."""
    return Field(default, validation_alias=AliasChoices(*names), **limits)


class JsonSchema(Lenient):
    name: str = ""
    description: str = ""
    body: Json = Field(alias="schema")
    strict: bool = True


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    body: Json | None = Field(None, alias="schema")  # llama-server's shorter form


class StreamOptions(Lenient):
    include_usage: bool = False


class Body(Lenient):
    model: str = ""
    keep_alive: Annotated[float | None, BeforeValidator(_seconds)] = None
    """How long the model stays loaded afterwards. Below 0, for good."""

    @property
    def images(self) -> list[bytes]:
        return []


class Completing(Body):
    """`Sampling` sets the ranges of its fields, and their defaults."""

    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "audio": (_TEXT_ONLY,),
        "modalities": (_TEXT_ONLY, ["text"], []),
        "web_search_options": ("this server reaches no other",),
        "best_of": ("n gives several replies to choose from", 0, 1),
        "lora": ("--lora sets the adapter of all requests", []),
        "image_data": ("images go in the messages of a chat", []),
        "min_tokens": ("only ignore_eos keeps a reply from ending", 0),
        "post_sampling_probs": ("probabilities are the model's own", False),
        "grammar_lazy": ("a grammar holds from the first token", False),
        "include_stop_str_in_output": ("a reply ends before its stop string", False),
        **dict.fromkeys(_BUDGETS, ("only a chat tells reasoning from its answer", -1)),
        **dict.fromkeys(("guided_regex", "guided_choice", "structured_outputs"), (_FORMATS, "", [], {})),
    }

    n: int = either("n", "n_cmpl", default=1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    sse_ping_interval: float | None = None
    max_tokens: int = either(
        "n_predict",
        "max_completion_tokens",
        "max_tokens",
        "max_output_tokens",
        "num_predict",
        default=-1,
        ge=-1,
    )
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], BeforeValidator(_stops)] = either(
        "stop", "stop_sequences", default=[], max_length=128
    )
    stop_token_ids: list[int] = []
    n_indent: int = 0
    t_max_predict_ms: float = 0
    seed: int = -1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    min_keep: int = Field(0, ge=0)
    typical_p: float | None = None
    top_n_sigma: float | None = None
    dynatemp_range: float | None = None
    dynatemp_exponent: float | None = None
    repeat_penalty: float | None = either("repeat_penalty", "repetition_penalty")
    repeat_last_n: int | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: list[str] | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    mirostat: int | None = None
    mirostat_tau: float | None = None
    mirostat_eta: float | None = None
    adaptive_target: float = -1
    samplers: str | list[str] | None = None
    presence_penalty: float = Field(0.0, ge=-1000, le=1000)
    frequency_penalty: float = Field(0.0, ge=-1000, le=1000)
    logit_bias: Annotated[list[tuple[int | str, bool | float]], BeforeValidator(_biases)] = []
    """A text stands for each of its tokens. False forbids one."""
    ignore_eos: bool = False
    cache_prompt: bool = True
    cache_salt: str = ""
    response_format: ResponseFormat = ResponseFormat(schema=None)
    json_schema: Json | None = either("json_schema", "guided_json")
    grammar: str = either("grammar", "guided_grammar", default="")

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        given = {name: value for name, value in given.items() if value is not None}
        if isinstance(given.get("options"), dict):  # Ollama's
            options = given.pop("options")
            given = options | given
        for name, odd, usual in (("top_k", -1, 0), ("n_predict", -2, -1), ("num_predict", -2, -1)):
            if given.get(name) == odd:
                given[name] = usual
        # Front ends send these switches with every request, also where there is nothing to switch.
        for name, needs in (("post_sampling_probs", "logprobs"), ("grammar_lazy", "grammar")):
            if not given.get(needs):
                given.pop(name, None)
        return given

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report beside each; None for no log-probabilities at all."""
        return None

    def as_text(self, **fields: Any) -> "TextBody":
        """With the same sampling and limits. The `fields` are not checked."""
        shared = {
            name: getattr(self, name) for name in self.model_fields_set & Completing.model_fields.keys()
        }
        return TextBody.model_construct(**shared, **fields)


class TextBody(Completing):
    prompt: Annotated[list[list[str | int]], BeforeValidator(_prompts), Field(min_length=1)]
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=100)

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        given = super().spelled_out(given)
        if isinstance(asked := given.get("logprobs"), bool):  # as in a chat
            given["logprobs"] = given.pop("top_logprobs", 0) if asked else None
        return given

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class ChatBody(Completing):
    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=100)
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    allowed_tools: Tools | None = None
    """The model is told of the others too."""
    parallel_tool_calls: bool = True
    reasoning_budget: int = Field(-1, ge=-1)
    reasoning_budget_message: str = Field("", max_length=4096)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "parsed", "none", "raw"] | None = None
    chat_template_kwargs: Json = {}
    truncation: Literal["auto", "disabled"] = "disabled"
    num_ctx: int = 0
    """The context that an Ollama client counts on."""
    add_generation_prompt: bool = True
    continue_final_message: bool | Literal["content", "reasoning_content"] | None = None

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        given = super().spelled_out(given)
        if isinstance(choice := given.get("tool_choice"), dict) and isinstance(
            allowed := choice.get("allowed_tools"), dict
        ):
            given |= {"tool_choice": allowed.get("mode"), "allowed_tools": allowed.get("tools")}
        if choice == "any":
            given["tool_choice"] = "required"
        for name in ("tools", "allowed_tools"):
            if isinstance(given.get(name), list):
                given[name] = functions_among(given[name], may_call=choice != "none")
        for name in _BUDGETS:
            if (budget := given.pop(name, -1)) != -1:
                given.setdefault("reasoning_budget", budget)
        for name in ("reasoning", "thinking", "think"):
            given = _thinking(given.pop(name, None)) | given
        if given.get("reasoning_budget") == 0:
            given["enable_thinking"] = False
        return given

    @property
    def images(self) -> list[bytes]:
        return [part for one in self.messages for part in one.content or () if isinstance(part, bytes)]

    @property
    def thinks(self) -> bool | None:
        """None if it is left to the server."""
        if self.enable_thinking is None and self.reasoning_effort:
            return self.reasoning_effort != "none"
        return self.enable_thinking

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _thinking(asked: Any) -> Json:
    """From Ollama's boolean or level, OpenAI's and OpenRouter's object, or Anthropic's."""
    if not isinstance(asked, dict):
        asked = {"effort" if isinstance(asked, str) else "enabled": asked}
    is_on = asked["type"] != "disabled" if "type" in asked else asked.get("enabled")
    budget = asked.get("budget_tokens", asked.get("max_tokens"))
    meanings = {"reasoning_effort": asked.get("effort"), "enable_thinking": is_on, "reasoning_budget": budget}
    return {name: value for name, value in meanings.items() if value is not None}
