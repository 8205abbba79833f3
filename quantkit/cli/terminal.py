"""Keeps text from files and models from acting on the terminal."""

import re

# C0 and C1 controls, line separators, and the overrides that reorder what follows them.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, other than those in `keep`, as backslash escapes."""
    return _CONTROLS.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)
