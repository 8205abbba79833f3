"""What one reply may be. Its grammar and its parser both follow from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantkit.serve.calls.formats import CallFormat, Sections
from quantkit.serve.grammars.json_rules import JSON
from quantkit.serve.grammars.patterns import NAME, Markers, spaced
from quantkit.serve.grammars.schemas import Schema

Position = Literal["start", "reasoning", "answer"]


@dataclass(frozen=True)
class Form:
    answer: Schema | None = None
    """None for any text."""
    sections: Sections = field(default_factory=Sections)
    position: Position = "start"
    """Where the prompt leaves off."""
    continues: bool = False
    """The prompt ends within the text of a message."""
    format: CallFormat | None = None
    """None unless there are tools."""
    tools: Mapping[str, Schema] = field(default_factory=dict)
    must_call: bool = False
    parallel: bool = True
    markers: Markers = field(default_factory=Markers)

    @property
    def is_free(self) -> bool:
        """Whether it may have any text."""
        return not (self.must_call or self.answer)

    @property
    def call_in_reasoning(self) -> str:
        """What begins a call though reasoning was never closed, if anything can be told from talk of one."""
        known = self.format
        if not known or not known.openers or self.sections.answer_start:
            return ""
        if self.markers.has_token(known.openers[0]):
            return known.openers[0]
        before_name = known.head.partition(NAME)[0]
        return (
            spaced(known.openers[0], known.start, before_name)
            if before_name and known.arguments != JSON
            else ""
        )
