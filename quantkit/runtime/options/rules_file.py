"""Reads a YAML file of placement rules. docs/placement.md has the schema."""

import re
from collections.abc import Collection
from pathlib import Path

import yaml

from quantkit.errors import FormatError, UnsupportedError
from quantkit.files import read_text
from quantkit.runtime.options.rules import (
    PlacementOptions,
    Rule,
    cpu_moe_layers,
    parse_gpu_layers,
    parse_tensor_split,
)

VERSION = 1
_KEYS = ("version", "gpu-layers", "tensor-split", "cpu-moe", "n-cpu-moe", "rules")
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_placement_options(path: Path) -> PlacementOptions:
    text = read_text(path)
    try:
        # Nodes keep their lines and their text: loading would read 3:1 as 181, and hide a repeated key.
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise FormatError(
            f"{path}{line} is not YAML: {error.problem}. Indent with spaces, and single-quote patterns."
        ) from error
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:  # such as "\UFFFFFFFF"
        raise FormatError(f"{path} is not YAML. Give a file of placement rules.") from error
    if root is None:
        raise FormatError(f"{path} is empty. Give it some of: {', '.join(_KEYS)}.")
    return _Reader(path).placement_options(root)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def placement_options(self, root: yaml.Node) -> PlacementOptions:
        found = self._mapping(root, _KEYS)
        version = found.get("version")
        if version and not re.fullmatch(rf"{VERSION}(\.0)?", text := self._text(version).strip()):
            raise UnsupportedError(
                f"{self._path} has version {text!r}, and this quantkit reads placement files of version "
                f"{VERSION}. Correct it, or check for a newer quantkit."
            )
        self._check_keys(found, _KEYS)
        layers, split, every, count, rules = map(found.get, _KEYS[1:])
        is_every, first = bool(every and self._truth(every)), self._count(count) if count else None
        return PlacementOptions(
            parse_gpu_layers(self._text(layers), f"{self._at(layers)}: gpu-layers") if layers else None,
            parse_tensor_split(self._shares(split), f"{self._at(split)}: tensor-split") if split else None,
            cpu_moe_layers(is_every, first, f"{self._path}: ") or 0,
            self._rules(rules) if rules else (),
        )

    def _rules(self, node: yaml.Node) -> tuple[Rule, ...]:
        if not isinstance(node, yaml.SequenceNode):
            raise self._invalid(node, "a list of rules, each starting with '- match:'")
        rules, keys = [], ("match", "device")
        for item in node.value:
            self._check_keys(found := self._mapping(item, keys), keys)
            if len(found) < len(keys):
                raise self._invalid(item, "a rule with both match and device")
            pattern, device = (self._text(found[key]) for key in keys)
            rules.append(Rule.of(pattern, device, f"The rule {pattern} ({self._at(item)})"))
        return tuple(rules)

    def _mapping(self, node: yaml.Node, keys: Collection[str]) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self._invalid(node, f"lines of 'key: value', with the keys {', '.join(keys)}")
        found: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if (name := self._text(key).lower().replace("_", "-")) in found:
                raise FormatError(f"{self._at(key)}: {name} appears twice. Keep one.")
            found[name] = value
        return found

    def _check_keys(self, found: dict[str, yaml.Node], keys: Collection[str]) -> None:
        for name, value in found.items():
            if name not in keys:
                raise FormatError(f"{self._at(value)}: there is no key {name!r}. Use {', '.join(keys)}.")

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value:
            raise self._invalid(node, "one value (in single quotes, if it is a pattern)")
        return str(node.value)

    def _shares(self, node: yaml.Node) -> str | list[str]:
        return list(map(self._text, node.value)) if isinstance(node, yaml.SequenceNode) else self._text(node)

    def _truth(self, node: yaml.Node) -> bool:
        if (word := self._text(node).lower()) not in _TRUTH:
            raise self._invalid(node, "true or false")
        return _TRUTH[word]

    def _count(self, node: yaml.Node) -> int:
        if not re.fullmatch("[0-9]{1,18}", text := self._text(node)):
            raise self._invalid(node, "a number of layers")
        return int(text)

    def _at(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _invalid(self, node: yaml.Node, expected: str) -> FormatError:
        return FormatError(f"{self._at(node)} does not have what belongs there. Write {expected}.")
