"""The program that runs one chat template, in the Jinja dialect of Transformers. `sandbox.py` starts it.

Its arguments are the folders that hold Jinja. Each line of input and output is JSON: the first request is
the template's source, each later one a mapping of variables, and a reply has "text" or "error".
"""

import faulthandler
import json
import signal
import sys
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

if __name__ == "__main__":
    sys.path += sys.argv[1:]

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_CHARACTERS = 1 << 25
# The parent's limits are tighter. These hold if it is late or gone.
_BACKSTOP_BYTES = 1 << 30
_BACKSTOP_SECONDS = 60


class _Refusal(Exception):
    pass


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Python would call a stored `__html_format__` or the like with its own objects as arguments."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        Namespace.__setitem__(self, name, value)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


class _Environment(ImmutableSandboxedEnvironment):
    """Kimi's templates keep a queue in a list. Each render has its own copy of the variables."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


class _DictMaker:
    """Stands in for the class `dict`, whose unbound methods the sandbox does not vet."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _raise_exception(message: object) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, this keeps the order of keys and escapes no HTML."""
    value = list(value) if isinstance(value, GeneratorType) else value  # as `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(
        dict=_DictMaker(), namespace=_namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
    )
    return environment.from_string(source)


def _render(template: Template, variables: dict[str, Any]) -> str:
    if "fixed_date" in variables:  # for text that must be the same each day
        variables["strftime_now"] = datetime.fromisoformat(variables["fixed_date"]).strftime
    parts, length = [], 0
    for part in template.generate(variables):
        if (length := length + len(part)) > MAX_CHARACTERS:
            raise OverflowError(f"the prompt is longer than {MAX_CHARACTERS:,} characters")
        parts.append(part)
    return "".join(parts)


def _describe(error: Exception) -> str:
    if isinstance(error, TemplateSyntaxError):
        return f"line {error.lineno}: {error.message}"
    return (
        "it needs too much memory" if isinstance(error, MemoryError) else str(error) or type(error).__name__
    )


def _serve() -> None:
    # These reach the whole process group. Ctrl-C stops a reply, not the chat, and a server first drains.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    if sys.platform == "linux":
        import resource

        inherited, _ = resource.getrlimit(resource.RLIMIT_DATA)
        if not 0 <= inherited <= _BACKSTOP_BYTES:
            resource.setrlimit(resource.RLIMIT_DATA, (_BACKSTOP_BYTES, _BACKSTOP_BYTES))

    template = None
    for line in sys.stdin.buffer:
        faulthandler.dump_traceback_later(_BACKSTOP_SECONDS, exit=True)
        reply: dict[str, object]
        try:
            if template is None:
                template, reply = _compile(json.loads(line)), {"text": ""}
            else:
                reply = {"text": _render(template, json.loads(line))}
        except Exception as error:  # a template is a program, and can fail in any way
            reply = {"error": _describe(error)[:400], "refused": isinstance(error, _Refusal)}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
