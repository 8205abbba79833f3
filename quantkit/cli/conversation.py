"""The chat of `quantkit run`: its messages, and what each command does to them."""

import difflib
import os
import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import click

from quantkit.cli import chat_commands
from quantkit.cli.chat_commands import COMMANDS, SLASHED, command_in, unquoted
from quantkit.cli.chat_files import load_chat, question, save_chat
from quantkit.cli.replies import Replies, note
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError, ContextFullError, Error, FileChangedError, RankError
from quantkit.files import check_replaceable, decode_lines
from quantkit.serve.parts import Part, Piece
from quantkit.serve.reading import Json

_FULL = (
    "The chat has filled the context. /trim forgets its older half, and /retry then answers again. /clear "
    "starts anew. To keep it all, /save it, and /load it in a run with a larger -c."
)


class Chat:
    """The images go with the first question. A script cannot react to an error, so there it ends the chat."""

    def __init__(self, replies: Replies, system: Sequence[Json], images: Sequence[bytes]) -> None:
        self._replies, self._system, self._images = replies, list(system), images
        self._messages: list[Json] = []
        self._unanswered: Json | None = None
        """It is kept out of the messages, whose roles must alternate."""
        self._file: Path | None = None
        """It holds an earlier state of this chat, so /save may replace it unasked."""
        self._is_typed = sys.stdin.isatty()

    def run(self, *, remembers: bool) -> None:
        self._replies.chat(
            [*self._system, question("", self._images)]
        )  # is refused before loading, if at all
        self._replies.load()
        if self._is_typed:
            from quantkit.cli.keyboard import typed_messages

            note("/help lists the commands. Ctrl-C stops a reply, and /bye or Ctrl-D leaves.")
            lines = typed_messages(chat_commands.SETTINGS, remembers=remembers)
        else:
            lines = _piped_messages()
        with closing(lines):
            for line in filter(str.strip, lines):
                if command_in(line) == ("/bye", ""):
                    return
                try:
                    self._take(line)
                except (KeyboardInterrupt, click.Abort):
                    note("[stopped]")
                except (Error, OSError, click.UsageError) as error:
                    if not self._is_typed or isinstance(
                        error, FileChangedError | RankError | BrokenPipeError
                    ):
                        raise
                    click.echo(printable(self._advice(error)), err=True)

    def _advice(self, error: Exception) -> str:
        if isinstance(error, ContextFullError) and len(self._questions()) + bool(self._unanswered) > 1:
            return _FULL
        return error.format_message() if isinstance(error, click.UsageError) else str(error)

    def _take(self, line: str) -> None:
        if command := command_in(line):
            self._obey(*command)
            return
        # In piped input only the known commands are special: a line of someone's text may start with a slash.
        if (match := SLASHED.match(line)) and (self._is_typed or command_in("/" + line.lstrip("/"))):
            if match[1] == "/":
                word = f"/{match[2][:40]}"
                guess = "".join(
                    f" Did you mean {one}?" for one in difflib.get_close_matches(word, COMMANDS, 1)
                )
                raise ArgumentError(
                    f"There is no command {word}.{guess} /help lists them. To send it, type /{word}."
                )
            line = line[1:]
        self._answer(self._messages, question(line, () if self._messages else self._images))

    def _obey(self, name: str, argument: str) -> None:
        taking = {"/set": self._set, "/system": self._set_system, "/save": self._save, "/load": self._load}
        plain = {"/retry": self._retry, "/trim": self._trim, "/clear": self._clear}
        if name in taking:
            taking[name](argument)
        elif name == "/help":
            click.echo(chat_commands.HELP, err=True)
        elif argument:
            raise ArgumentError(f"{name} takes nothing after it. To send the line, start it with /{name}.")
        else:
            plain[name]()

    def _answer(self, earlier: list[Json], asked: Json) -> None:
        """The chat changes only if the reply begins."""
        parts: list[Part] = []
        self._unanswered = asked if earlier is self._messages else None
        try:
            self._replies.show(self._replies.chat([*self._system, *earlier, asked]), parts)
        finally:
            if parts:
                said = Piece(parts)
                thought = {"reasoning_content": said.reasoning} if said.reasoning else {}
                self._messages = [*earlier, asked, {"role": "assistant", "content": said.text, **thought}]
                self._unanswered = None

    def _questions(self) -> list[int]:
        return [index for index, message in enumerate(self._messages) if message["role"] == "user"]

    def _retry(self) -> None:
        if self._unanswered:
            self._answer(self._messages, self._unanswered)
        elif starts := self._questions():
            self._answer(self._messages[: starts[-1]], self._messages[starts[-1]])
        else:
            raise ArgumentError("There is nothing to answer again. Type a message first.")

    def _trim(self) -> None:
        starts = self._questions() + [len(self._messages)] * bool(self._unanswered)
        if len(starts) < 2:
            raise ArgumentError("There is nothing older to forget. /clear starts anew.")
        count = starts[len(starts) // 2]
        self._messages, self._file, self._images = self._messages[count:], None, ()
        note(f"The oldest {count} messages are forgotten.")

    def _clear(self) -> None:
        self._messages, self._unanswered, self._file = [], None, None
        note("The chat starts again.")

    def _set(self, argument: str) -> None:
        replies, (name, rest) = self._replies, [*argument.split(maxsplit=1), "", ""][:2]
        if not name:
            click.echo(printable(chat_commands.settings_text(replies.options), keep="\n"), err=True)
        elif name.lower() == "system":  # as in Ollama
            self._set_system(rest)
        else:
            earlier, replies.options = replies.options, chat_commands.with_setting(replies.options, argument)
            try:
                replies.chat([question("")])
            except BaseException:
                replies.options = earlier
                raise
            replies.warn_of_unread()
            note("Set.")

    def _set_system(self, argument: str) -> None:
        if not argument:
            shown = "\n".join(str(message.get("content")) for message in self._system)
            click.echo(printable(shown or "There is no system message of yours.", keep="\n\t"), err=True)
            return
        system = [{"role": "system", "content": text}] if (text := unquoted(argument)) else []
        self._replies.chat([*system, question("")])
        self._system = system
        note("The system message is set." if system else "The system message is removed.")

    def _save(self, argument: str) -> None:
        path = _path("/save", argument)
        messages = [*self._system, *self._messages, *filter(None, [self._unanswered])]
        if not messages:
            raise ArgumentError("There is nothing to save yet. Type a message first.")
        check_replaceable(path)
        if os.path.lexists(path) and path != self._file:
            asking = printable(f"{path} exists. Replace it?")
            if not (self._is_typed and click.confirm(asking, err=True)):
                raise ArgumentError(f"{path} exists, so nothing was saved. Give another name.")
        save_chat(path, messages)
        self._file = path
        note(f"Saved {len(messages)} message(s) to {path}.")

    def _load(self, argument: str) -> None:
        messages = load_chat(_path("/load", argument))
        count, unanswered = len(messages), messages.pop() if messages[-1]["role"] == "user" else None
        with suppress(ContextFullError):  # which /trim can mend
            self._replies.chat([*messages, unanswered or question("")])
        self._system = (
            [messages.pop(0)] if messages and messages[0]["role"] in ("system", "developer") else []
        )
        self._messages, self._unanswered, self._file, self._images = messages, unanswered, None, ()
        note(f"Loaded {count} message(s)." + " /retry answers the last." * bool(unanswered))


def _path(command: str, argument: str) -> Path:
    if not (name := unquoted(argument)) or "\0" in name:
        raise ArgumentError(f"{command} needs the name of a file, as in {command} chat.json.")
    return Path(os.path.expanduser(name))


def _piped_messages() -> Generator[str, None, None]:
    begun: list[str] = []
    for line in (line.removesuffix("\n") for line in decode_lines(sys.stdin.buffer, "Standard input")):
        begun.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(begun)
            begun.clear()
    if begun:
        yield "\n".join(begun)
