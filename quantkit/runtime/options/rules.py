"""Placement by hand, in llama.cpp's terms. docs/placement.md describes them."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from quantkit.checks import MAX_CONTEXT, check_number
from quantkit.errors import ArgumentError
from quantkit.format.name_pattern import NamePattern

CPU = "cpu"
ALL_LAYERS = MAX_CONTEXT
_DEVICE = re.compile(r"cpu|cuda(?::?(?P<ordinal>[0-9]{1,4}))?", re.I)
# A comma ends a rule only after a device, so that a pattern may hold {1,2}.
_OVERRIDE = re.compile(r"(?P<pattern>.+?)=\s*(?P<device>[\w:]+)\s*(?:,\s*|\Z)", re.S)


@dataclass(frozen=True)
class Rule:
    pattern: NamePattern
    """Searched for in the names of the file's tensors."""
    device: str
    origin: str
    """How the user would know it."""

    @classmethod
    def of(cls, pattern: str, device: str, origin: str) -> "Rule":
        if not (named := _DEVICE.fullmatch(device.strip())):
            raise ArgumentError(f"{origin} names the device {device!r}. Use CPU, or CUDA0, CUDA1 and so on.")
        place = CPU if named[0].lower() == CPU else f"cuda:{int(named['ordinal'] or 0)}"
        return cls(NamePattern(pattern, origin), place, origin)


@dataclass(frozen=True)
class PlacementOptions:
    """What they leave open is placed automatically."""

    gpu_layers: int | None = None
    """How many of the last stages go on GPUs, with their experts. The head counts as one."""
    tensor_split: tuple[float, ...] | None = None
    cpu_moe_layers: int = 0
    """How many of the first layers keep their routed experts on the CPU."""
    rules: tuple[Rule, ...] = ()
    """The first that matches a tensor decides, before `cpu_moe_layers` does."""

    @property
    def allows_gpu(self) -> bool:
        return self.gpu_layers != 0 or self.needs_gpu

    @property
    def needs_gpu(self) -> bool:
        return bool(self.gpu_layers or self.tensor_split or any(rule.device != CPU for rule in self.rules))


def parse_gpu_layers(value: int | str, name: str = "-ngl") -> int | None:
    words = {"auto": None, "-1": None, "all": ALL_LAYERS, "-2": ALL_LAYERS}
    if (text := str(value).strip().lower()) in words:
        return words[text]
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ArgumentError(f"{name} is {value!r}. Give a number of layers, all or auto.")
    return int(text)


def parse_tensor_split(value: str | Iterable[float | str], name: str = "--tensor-split") -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split("[,/]", value) if isinstance(value, str) else value))
    except (TypeError, ValueError):
        shares = ()
    if not any(shares) or not all(0 <= share < 1e30 for share in shares):
        raise ArgumentError(f"{name} is {value!r}. Give each GPU's share of the layers, such as 3,1.")
    return shares


def parse_rank_split(value: str | Iterable[float | str]) -> tuple[float, ...]:
    with suppress(ArgumentError):
        if min(shares := parse_tensor_split(value)) > 1e-30:
            return shares
    raise ArgumentError(f"--rank-split is {value!r}. Give each rank a share above 0, such as 3,1.")


def parse_overrides(value: str | Iterable[str] | Mapping[str, str]) -> tuple[Rule, ...]:
    if isinstance(value, Mapping):
        return tuple(Rule.of(str(key), str(to), f"-ot {key}={to}") for key, to in value.items())
    rules = []
    for text in map(str, [value] if isinstance(value, str) or not isinstance(value, Iterable) else value):
        found = list(_OVERRIDE.finditer(text))
        if not found or "".join(match[0] for match in found) != text:
            raise ArgumentError(f"-ot {text} is not REGEX=DEVICE. Write it like exps=CPU.")
        for pattern, device in (match.groups() for match in found):
            rules.append(Rule.of(pattern, device, f"-ot {pattern}={device}"))
    return tuple(rules)


def cpu_moe_layers(every: bool, count: int | None, where: str = "--") -> int | None:
    """`where` starts the names of the two options."""
    if count is None:
        return ALL_LAYERS if every else None
    if every:
        raise ArgumentError(f"{where}cpu-moe means every layer, so n-cpu-moe has no effect. Drop one.")
    check_number(f"{where}n-cpu-moe", count, 0, whole=True)
    return int(count)
