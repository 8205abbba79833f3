"""The terminal as a client of the server's conversation model: it sends bodies, and shows the parts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import click

from quantkit.cli.reply_options import reply_config
from quantkit.cli.terminal import printable
from quantkit.errors import ContextFullError
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.generate.reply import work_line
from quantkit.serve.bodies import ChatBody, TextBody
from quantkit.serve.config import Config
from quantkit.serve.generation import Generation
from quantkit.serve.parts import Part
from quantkit.serve.reading import Json, read
from quantkit.serve.refusals import RequestError
from quantkit.serve.service import Service
from quantkit.text.chat import ChatTemplate


def note(text: str) -> None:
    click.secho(printable(text, keep="\n\t"), err=True, dim=True)


class Replies:
    """`options` are the values of `reply_options`. They can be replaced between replies."""

    def __init__(self, engine: Engine, template: str | None, options: Mapping[str, Any]) -> None:
        self._engine, self.options = engine.for_generating(), options
        self._service = Service(self._engine, Config(template=template))

    @cached_property
    def _batch(self) -> Batch:
        return Batch(self._engine, 1, one_user=True)

    def load(self) -> None:
        _ = self._batch

    def chat(self, messages: Sequence[Json]) -> Generation:
        """Checks all that it can, and computes nothing."""
        if isinstance(self._service.chats, str):
            ChatTemplate(self._engine.file, self._service.tokenizer)  # raises, with no advice for a server
        variables = reply_config(self.options).template_variables
        return self._order(read(ChatBody, {"messages": list(messages), "chat_template_kwargs": variables}))

    def complete(self, text: str) -> Generation:
        return self._order(read(TextBody, {"prompt": text}))

    def warn_of_unread(self) -> None:
        if not isinstance(chats := self._service.chats, str):
            chats.warn_of_unread(reply_config(self.options).template_variables)

    def _order(self, body: ChatBody | TextBody) -> Generation:
        service = self._service
        service.config = reply_config(self.options, service.config.template)
        try:
            order = service.chat(body) if isinstance(body, ChatBody) else service.complete(body)
        except RequestError as error:
            if error.code == "context_length_exceeded":
                raise ContextFullError(str(error).replace("start the server with", "use")) from None
            raise
        return order.generations[0]

    def show(self, reply: Generation, parts: list[Part]) -> None:
        """Computes it, and keeps what was shown in `parts` however it ends."""
        batch, finish = self._batch, None
        try:
            batch.waiting.append(reply)
            while not finish:
                batch.step()
                while reply.pieces:
                    if (piece := reply.pieces.popleft()).error:
                        raise piece.error
                    for part in piece.parts:
                        _show(part, parts)
                    finish = piece.finish
        finally:
            batch.abandon()
            if parts:
                _close(parts[-1])
        if finish == "length" and reply.chosen != self.options["max_tokens"]:
            raise ContextFullError(
                f"The context of {self._engine.context:,} tokens is full, so the reply stops here. "
                "Use a larger context (-c)."
            )
        if reply.chosen:
            times = reply.started_at, reply.first_at, reply.last_at
            note(f"[{work_line(reply.prompt_length, reply.reused or 0, reply.chosen, times, reply.stream)}]")


def _show(part: Part, shown: list[Part]) -> None:
    """Reasoning goes to stderr, so that a pipe gets only the answer."""
    earlier, is_reasoning = shown[-1] if shown else None, part.kind == "reasoning"
    shown.append(part)
    if not earlier or earlier.kind != part.kind:
        if earlier:
            _close(earlier)
        if is_reasoning:
            note("[thinking]")
    text = printable(part.text, keep="\n\t")
    click.echo(click.style(text, dim=True) if is_reasoning else text, err=is_reasoning, nl=False)


def _close(last: Part) -> None:
    if last.kind == "reasoning":
        note("\n[end of thinking]")
    else:
        click.echo()
