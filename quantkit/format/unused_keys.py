"""Refuses a file whose metadata asks for something that its reader would leave undone."""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from quantkit.errors import UnsupportedError
from quantkit.format.reader import GGUFFile


def matches(name: str, patterns: str) -> bool:
    """`patterns` are globs with white space between them."""
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def refuse_unused(
    file: GGUFFile, keys: Iterable[str], neutral: Mapping[str, Collection[object]], prefix: str = ""
) -> None:
    """`neutral` has, for patterns of keys less their prefix, the values that ask for nothing.

    An array is neutral if all its items are.
    """
    for key in keys:
        value, name = file.metadata[key], key.removeprefix(prefix)
        allowed = [each for patterns, values in neutral.items() if matches(name, patterns) for each in values]
        if not allowed or any(item not in allowed for item in (value if type(value) is list else [value])):
            raise unhonoured(file, key)


def unhonoured(file: GGUFFile, key: str) -> UnsupportedError:
    return UnsupportedError(
        f"{file.path} sets {key[:120]} to {reprlib.repr(file.metadata[key])}, which quantkit cannot honour, "
        "so its output could be wrong. Use a model without that, or the tool that made this one."
    )
