"""Puts messages in an order that one template takes. Agents send roles in any."""

from dataclasses import dataclass
from typing import Any

from quantkit.serve.calls.probing import QUESTION, RESULT, TEXT, THOUGHT, Message, Probe


@dataclass(frozen=True)
class Turns:
    takes_system: bool = True
    takes_later_system: bool = True
    """Many refuse all but the first message in that role, and others leave them out without a word."""
    alternates: bool = False
    """It wants the user first, and an answer between any two of the user's messages."""

    @classmethod
    def of(cls, probe: Probe) -> "Turns":
        def shows(*messages: Message) -> bool:
            text = probe.whole(messages=list(messages))
            return all(message["content"] in text for message in messages)

        if not shows(QUESTION):
            return cls()
        first, later = ({"role": "system", "content": text} for text in (TEXT, RESULT))
        return cls(
            shows(first, QUESTION),
            shows(first, QUESTION, {"role": "assistant", "content": THOUGHT}, later, QUESTION),
            not shows(QUESTION, QUESTION | {"content": TEXT}),
        )

    def arranged(self, messages: list[Message]) -> list[Message]:
        runs: list[list[Message]] = []
        for message in messages:
            last = runs[-1][-1] if runs else {"role": None}
            if message["role"] == "system" and not self._keeps_system_after(last):
                message = message | {"role": "user"}
            if self._joins(last, message):
                runs[-1].append(message | {"role": last["role"]})
                continue
            if self.alternates and message["role"] == "assistant" and all(_is_system(run) for run in runs):
                runs.append([{"role": "user", "content": ""}])
            runs.append([message])
        return list(map(_as_one, runs))

    def _keeps_system_after(self, last: Message) -> bool:
        return self.takes_system and (self.takes_later_system or last["role"] in (None, "system"))

    def _joins(self, last: Message, message: Message) -> bool:
        roles = (last["role"], message["role"])
        if roles == ("system", "system"):
            return not self.takes_later_system
        # An answer that was made up to follow a result would teach the model to give such answers.
        is_same_side = roles in (("user", "user"), ("tool", "user"), ("assistant", "assistant"))
        return self.alternates and is_same_side and not (last.get("tool_calls") or message.get("tool_calls"))


def _is_system(run: list[Message]) -> bool:
    return bool(run[0]["role"] == "system")


def _as_one(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    contents = [message["content"] for message in run if message.get("content")]
    whole = {key: value for message in run for key, value in message.items()}
    if all(isinstance(content, str) for content in contents):
        return whole | {"content": "\n\n".join(contents)}
    return whole | {"content": [part for content in contents for part in _parts(content)]}


def _parts(content: Any) -> Any:
    """With a line break, as two texts side by side could spell a control token."""
    return [{"type": "text", "text": f"\n{content}\n"}] if isinstance(content, str) else content
