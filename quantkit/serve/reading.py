"""Reads a request's JSON. Only what would change the result and cannot be honoured is refused."""

import codecs
import logging
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, TypeAlias, TypeVar

from pydantic import AliasChoices, BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from quantkit.serve.refusals import RequestError

Json: TypeAlias = dict[str, Any]
_Body = TypeVar("_Body", bound=BaseModel)

_MOST_NOTED = 200
_TOO_DEEP = "recursion limit exceeded"
_noted: set[str] = set()


def note_ignored(name: str, what: str = "field") -> None:
    """Logs each name once. Clients choose the names, so their number and length are bounded."""
    if len(_noted) < _MOST_NOTED and (shown := f"{what} {name[:60]!a}") not in _noted:
        _noted.add(shown)
        last = " Further ones will not be named." * (len(_noted) == _MOST_NOTED)
        logging.getLogger("quantkit").warning("Ignoring the %s in requests.%s", shown, last)


def unsupported(name: str, why: str, param: str = "") -> RequestError:
    message = f"{name} is not supported: {why}. Leave it out."
    return RequestError(message, param or name, code="unsupported_parameter")


class Open(BaseModel):
    """Keeps the fields that it does not know, for whatever reads it next. A null counts as absent."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    REFUSED: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """For each field that cannot be honoured: the reason, and then its neutral values."""

    @model_validator(mode="before")
    @classmethod
    def _plain(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        plain = {
            name: int(value) if type(value) is float and value.is_integer() else value
            for name, value in cls.spelled_out(given).items()
            if value is not None
        }
        for name in plain.keys() & cls.REFUSED:
            why, *neutral = cls.REFUSED[name]
            if plain[name] not in neutral:
                raise unsupported(name, why)
        return plain

    @classmethod
    def spelled_out(cls, given: Json) -> Json:
        """Rewrites other spellings of its fields."""
        return given

    @property
    def rest(self) -> Json:
        return self.model_extra or {}


class Lenient(Open):
    """Ignores the fields that it does not know."""

    def model_post_init(self, context: Any) -> None:
        for name in self.rest:
            if name not in _spellings(type(self)):  # a second spelling of a field that counts
                note_ignored(name)


@cache
def _spellings(kind: type[BaseModel]) -> list[Any]:
    aliases = (field.validation_alias for field in kind.model_fields.values())
    return [name for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices]


def _decoded(data: bytes, *, partial: bool = False) -> Any:
    try:
        return from_json(data, allow_inf_nan=False, allow_partial="trailing-strings" if partial else False)
    except ValueError as error:
        if partial and _TOO_DEEP not in str(error):
            return None
        limit = "it is nested more than 200 levels deep"  # the parser's own limit
        raise ValueError(str(error).replace(_TOO_DEEP, limit)) from None


def arguments_of(text: str) -> Json:
    """Of a tool call. If the call was cut off, they are as many as it got to."""
    return value if isinstance(value := _decoded(text.encode(), partial=True), dict) else {}


def object_of(data: bytes) -> Json:
    try:
        given = _decoded(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise RequestError(f"The body is not JSON: {error}. Send a JSON object in UTF-8.") from None
    if not isinstance(given, dict):
        raise RequestError("The body is not a JSON object. Send one, with the request's fields.")
    return given


def read(kind: type[_Body], given: Json) -> _Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # Of a union's faults, the deepest is in the branch that was meant.
        faults = error.errors(include_url=False, include_input=False)[:50]
    related = (fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1])
    where, fault = max(
        ((_path(fault["loc"], given, fault["type"] == "missing"), fault) for fault in related),
        key=lambda pair: pair[0].count(".") + pair[0].count("["),
    )
    cause = fault["msg"].removeprefix("Value error, ")[:400]
    raise RequestError(f"{where}: {cause}.", where, code="invalid_value")


def _path(steps: tuple[int | str, ...], value: Any, is_missing: bool) -> str:
    """Such as `messages[0].role`, without the names that pydantic gives the branches of a union."""
    path = ""
    for number, step in enumerate(steps, 1):
        if isinstance(value, list) and isinstance(step, int) and step < len(value):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (is_missing and number == len(steps))):
            path, value = f"{path}.{str(step)[:80]}", value.get(step)
    return path.removeprefix(".") or "".join(map(str, steps[:1]))
