"""Turns a conversation into a prompt with the model's own chat template."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias

from quantkit.errors import TemplateError
from quantkit.format import GGUFFile
from quantkit.text.continuing import CONTINUE, left_open
from quantkit.text.images import MARKERS, expanded, for_template, images_in
from quantkit.text.messages import Message, normalize_messages
from quantkit.text.ollama import GEMMA_TEMPLATE, is_ollamas_gemma
from quantkit.text.sandbox import ConversationRefusedError, SandboxedTemplate
from quantkit.text.special import Span
from quantkit.text.tokenizer import Tokenizer
from quantkit.text.vocabulary import KEY_PREFIX, TokenType

_KEY = "tokenizer.chat_template"
_TOOL_KEY = f"{_KEY}.tool_use"
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PROBE = "8675309"
_REMEDY = "a raw prompt (`quantkit run --raw`) or another GGUF file of this model."
_TOKEN_VARIABLES = {
    "bos": "bos_token",
    "eos": "eos_token",
    "unknown": "unk_token",
    "seperator": "sep_token",
    "padding": "pad_token",
    "mask": "mask_token",
}

Variables: TypeAlias = dict[str, Any]
"""What a template is given, `messages` among them."""


class ChatTemplate:
    """Raises TemplateError at once if the file has no template that compiles. `source` replaces its own."""

    def __init__(self, file: GGUFFile, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._file, self._path, self._tokenizer = file, file.path, tokenizer
        self._tool_source = None if source else _stored(file, _TOOL_KEY)
        self.source = source = _CHATML if source == "chatml" else source or _stored_for_chat(file)
        # A template made for tools loops over them unchecked. Thinking is on, as in llama.cpp.
        tools: list[Any] | None = [] if source == _stored(file, _TOOL_KEY) else None
        self._defaults = {"tools": tools, "documents": None, "enable_thinking": True}
        try:
            self._template = SandboxedTemplate(source.removeprefix("\ufeff"))
        except TemplateError as error:
            raise self._failure("does not compile", error, f"Use {_REMEDY}") from None
        self._special_tokens = token_variables(file, tokenizer)

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template for a conversation with tools: the file's `tool_use` one, or else this one."""
        if self._tool_source in (None, self.source):
            return self
        return ChatTemplate(self._file, self._tokenizer, self._tool_source)

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        return self.fill({"messages": normalize_messages(messages)}, add_generation_prompt)

    def encode(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        adapt: Callable[[Variables], Variables] = dict,
    ) -> list[int]:
        """The prompt's ids. Only the template and `adapt` can write control tokens, never a message."""
        shield = _Shield((*self._tokenizer.special.markers, *MARKERS))
        hidden = shield.hide({**(variables or {}), "messages": normalize_messages(messages)})
        texts, runs = expanded(
            self._with_placeholders(hidden, add_generation_prompt, adapt), images_in(hidden["messages"])
        )
        ids: list[int] = []
        for (text, literal), run in zip(map(shield.reveal, texts), [*runs, ()], strict=True):
            ids += [*self._tokenizer.encode(text, add_bos=False, literal=literal), *run]
        bos = self._tokenizer.bos_id
        if self._tokenizer.adds_bos and bos is not None:
            has_bos = bos in ids and texts[0].lstrip().startswith(self._tokenizer.vocabulary.tokens[bos])
            return ids if has_bos else [bos, *ids]
        return ids

    def _with_placeholders(
        self, variables: Variables, add_generation_prompt: bool, adapt: Callable[[Variables], Variables]
    ) -> str:
        """Render, with one placeholder for each image."""

        def fill(as_parts: bool) -> str:
            messages = [for_template(message, as_parts=as_parts) for message in variables["messages"]]
            return self.fill(adapt({**variables, "messages": messages}), add_generation_prompt)

        if not (images := images_in(variables["messages"])):
            return self.fill(adapt(variables), add_generation_prompt)
        with suppress(TemplateError):  # it may take only strings
            if (text := fill(as_parts=True)).count(images[0].placeholder) == len(images):
                return text
        if (count := (text := fill(as_parts=False)).count(images[0].placeholder)) != len(images):
            raise TemplateError(
                f"The chat template of {self._path} wrote {count} image(s) for the {len(images)} given. "
                "Put images in the user's messages."
            )
        return text

    @cached_property
    def _takes_only_parts(self) -> bool:
        """As SmolVLM's first template does, which leaves out any content that is a string."""
        if "image" not in self.source or "is string" in self.source:
            return False
        with suppress(TemplateError):
            return _PROBE not in self._render({"messages": [{"role": "user", "content": _PROBE}]}, False)
        return False

    def fill(self, variables: Variables, add_generation_prompt: bool) -> str:
        """Render, with no check of the messages."""
        if variables.get(CONTINUE) and variables["messages"][-1]["role"] == "assistant":
            return left_open(self.fill, variables)
        if self._takes_only_parts:
            variables = {**variables, "messages": list(map(_in_parts, variables["messages"]))}
        return self._render(variables, add_generation_prompt)

    def _render(self, variables: Variables, add_generation_prompt: bool) -> str:
        fixed = {"add_generation_prompt": bool(add_generation_prompt)}
        try:
            return self._template.render({**self._defaults, **self._special_tokens, **variables, **fixed})
        except ConversationRefusedError as error:
            raise self._failure("refused the conversation", error, "Change the messages.") from None
        except TemplateError as error:
            raise self._failure("failed", error, f"Check the messages, or use {_REMEDY}") from None

    def _failure(self, what: str, cause: Exception, remedy: str) -> TemplateError:
        one_line = " ".join(str(cause).split()).rstrip(".")
        return TemplateError(f"The chat template of {self._path} {what}: {one_line}. {remedy}")


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    text = message.get("content")
    return {**message, "content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def token_variables(file: GGUFFile, tokenizer: Tokenizer) -> dict[str, str]:
    vocabulary = tokenizer.vocabulary
    # As in Transformers, a token that the model lacks is undefined. llama.cpp's stand-in may be a comma.
    return {
        name: vocabulary.tokens[token]
        for role, name in _TOKEN_VARIABLES.items()
        if (token := vocabulary.roles.get(role)) is not None
        if vocabulary.types[token] != TokenType.NORMAL
        or file.metadata.get(f"{KEY_PREFIX}{role}_token_id") == token
    }


def _stored(file: GGUFFile, key: str) -> str | None:
    source = file.metadata.get(key)
    return source if isinstance(source, str) and source.strip() else None


def _stored_for_chat(file: GGUFFile) -> str:
    source = _stored(file, _KEY) or _stored(file, f"{_KEY}.default")
    if source in (None, "chatml"):  # llama.cpp takes that name in place of a template
        source = _stored(file, _TOOL_KEY) or (source and _CHATML)
    if source and re.fullmatch(r"[a-z][a-z0-9_.-]{2,39}", source):
        raise TemplateError(
            f"{file.path} only names its chat template ({_KEY} is {source!r}). Store the template itself "
            f"with `quantkit edit --chat-template`, or use {_REMEDY}"
        )
    if source:
        return source
    if is_ollamas_gemma(file):
        return GEMMA_TEMPLATE
    if named := [key for key in file.metadata if key.startswith(f"{_KEY}.") and _stored(file, key)]:
        raise TemplateError(
            f"{file.path} has no chat template ({_KEY}), only one for another task ({named[0][:80]}). "
            f"Use {_REMEDY}"
        )
    if file.architecture == "deepseek4":
        raise TemplateError(
            f"{file.path} has no chat template ({_KEY}), as DeepSeek publishes none for V4. llama.cpp has "
            "one in models/templates/deepseek-ai-DeepSeek-V4*.jinja: store it in the GGUF file with "
            "`quantkit edit --chat-template`, or give it to `quantkit serve --chat-template-file`."
        )
    raise TemplateError(
        f"{file.path} has no chat template ({_KEY}), so it is probably a base model. "
        "Use a raw prompt (`quantkit run --raw`), or the model's instruct version."
    )


class _Shield:
    """Carries the markers in messages through a template as numbers, to learn where they end up.

    Digits survive trimming, changes of case and JSON, and a random key cannot be typed or guessed.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._key = f"1{secrets.randbelow(10**30):030}"
        self._hidden: dict[str, str] = {}

    def hide(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self.hide(item) for item in value]
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, str) and (present := [marker for marker in self._markers if marker in value]):
            return re.sub("|".join(map(re.escape, present)), self._number, value)
        return value

    def _number(self, marker: re.Match[str]) -> str:
        return self._hidden.setdefault(marker[0], f"{self._key}{len(self._hidden):08}")

    def reveal(self, rendered: str) -> tuple[str, list[Span]]:
        """The text with the markers back in it, and their places."""
        markers = {number: marker for marker, number in self._hidden.items()}
        parts, spans, length = [], [], 0
        for part in re.split(f"({self._key}[0-9]{{8}})", rendered):
            if part in markers:
                part = markers[part]
                spans.append((length, length + len(part)))
            parts.append(part)
            length += len(part)
        return "".join(parts), spans
