"""Reads a chat's messages at a terminal: editing, pastes, several lines and history."""

import logging
import re
import sys
from collections.abc import Collection, Generator
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session, get_app
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from quantkit.cli.chat_commands import COMMANDS, SLASHED, command_in

_QUOTES = '"""'


def typed_messages(settings: Collection[str], *, remembers: bool) -> Generator[str, None, None]:
    """`settings` are the names that /set takes."""
    with create_app_session(output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)):
        session = PromptSession[str](
            "> ",
            multiline=True,
            prompt_continuation=". ",
            key_bindings=_bindings(),
            history=_history() if remembers else InMemoryHistory(),
            completer=WordCompleter(partial(_completions, settings), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=4,
        )
        is_warned = False
        while True:
            try:
                text, is_warned = session.prompt(), False
            except EOFError:
                return
            except KeyboardInterrupt:
                if is_warned:
                    return
                # It may have been meant for a reply that had just ended.
                if is_warned := not session.default_buffer.text:
                    click.echo("To leave, press Ctrl-C again or type /bye.", err=True)
                continue
            quoted = re.fullmatch(rf"(/system\s+)?{_QUOTES}\n?(.*?)\n?{_QUOTES}\s*", text, re.DOTALL)
            yield (quoted[1] or "") + _as_text(quoted[2], unless=bool(quoted[1])) if quoted else text


def _as_text(text: str, *, unless: bool = False) -> str:
    return f"/{text}" if SLASHED.match(text) and not unless else text


def _bindings() -> KeyBindings:
    keys, is_editing = KeyBindings(), has_focus("DEFAULT_BUFFER")

    @keys.add(Keys.BracketedPaste, filter=is_editing)
    def paste(event: KeyPressEvent) -> None:
        text = re.sub(r"\r\n?", "\n", event.data)
        event.current_buffer.insert_text(_as_text(text, unless=event.current_buffer.cursor_position > 0))

    @keys.add("escape", "enter", filter=is_editing)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=is_editing)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        text, waiting = buffer.text, event.key_processor.input_queue
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
        elif any(key.key not in (Keys.CPRResponse, Keys.ControlD) for key in waiting) and not command_in(
            text
        ):
            if "\n" not in text and SLASHED.match(text):  # a paste that the terminal did not mark
                buffer.text = _as_text(text)
                buffer.cursor_position += 1
        elif not (re.match(rf"(/system\s+)?{_QUOTES}", text) and text.count(_QUOTES) % 2):
            buffer.validate_and_handle()
            return
        buffer.insert_text("\n")

    @keys.add("tab", filter=is_editing & Condition(_is_prose))
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    return keys


def _completions(settings: Collection[str]) -> list[str]:
    return [f"/set {name}" for name in settings] if " " in get_app().current_buffer.text else list(COMMANDS)


def _is_prose() -> bool:
    return not re.fullmatch(r"/[\w -]*", get_app().current_buffer.text)


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):  # a full disk must not cost the message
            Path(str(self.filename)).touch(0o600)
            super().store_string(string)


def _history() -> History:
    path = platformdirs.user_state_path("quantkit", appauthor=False) / "history"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.open("rb+").close()
    except OSError as error:
        logging.getLogger("quantkit").warning("No history is kept in %s: %s.", path, error.strerror)
        return InMemoryHistory()
    return _History(str(path))
