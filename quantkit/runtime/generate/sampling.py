"""The settings of llama.cpp's samplers. A user's options outrank the defaults in the file."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantkit.checks import check_number
from quantkit.errors import ArgumentError, FormatError
from quantkit.format import GGUFFile
from quantkit.format.unused_keys import unhonoured
from quantkit.text.vocabulary import KEY_PREFIX, read_array

_LOG = logging.getLogger("quantkit")

_PREFIX = "general.sampling."
_STORED = {
    "temp": "temperature",
    **{name: name for name in ("top_k", "top_p", "min_p")},
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
    **{name: name for name in ("xtc_probability", "xtc_threshold")},
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}
"""The option that each key gives a default for."""
_DRY = ("dry_multiplier", "dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers")
OPTIONS = (
    *_STORED.values(),
    *("seed", "typical_p", "top_n_sigma", "dynatemp_range", "dynatemp_exponent", *_DRY, "samplers"),
)
"""What a user can set: the fields of `Sampling`, with `samplers` for its sequence."""

_STAGES = {
    "penalties": "repeat_penalty",
    "dry": "dry_multiplier",
    "top_n_sigma": "top_n_sigma",
    "top_k": "top_k",
    "typ_p": "typical_p",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc": "xtc_probability",
    "temperature": "temperature",
}
"""In the usual order, each with the option that turns it on."""
_SPELLINGS = {stage.replace("_", ""): stage for stage in _STAGES} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "infill": "infill",
    **dict.fromkeys(("typ", "typical", "typicalp"), "typ_p"),
}
_LETTERS = dict(zip("edskypmxt", _STAGES, strict=True)) | {"i": "infill", "a": ""}
_IDLE_STAGES = ("", "adaptivep", "tfs", "tfsz")  # nothing can turn these on
_MOST_STAGES = _MOST_BREAKERS = 64


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int = 40
    """0 sets no limit."""
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64
    """How many of the latest tokens the penalty covers; -1 for all."""
    seed: int | None = None
    xtc_probability: float = 0.0
    """The chance that, of the tokens at least as likely as the threshold, only the least likely is kept."""
    xtc_threshold: float = 0.1
    mirostat: int = 0
    """Its version, or 0 for none. It takes the place of all stages but the temperature."""
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    typical_p: float = 1.0
    """The mass to keep, of the tokens whose surprise is nearest to the entropy (arXiv:2202.00666)."""
    top_n_sigma: float = -1.0
    """How many standard deviations a logit may lie below the best. 0 or less sets no limit."""
    dynatemp_range: float = 0.0
    """How far the temperature falls where the model is sure, and rises where it is not."""
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    """A token that would lengthen a repeat of n tokens loses multiplier x base ^ (n - allowed length)."""
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")
    min_keep: int = 0
    """The fewest candidates that top-p, min-p, typical-p and XTC leave. Only a request sets it."""
    sequence: tuple[str, ...] = tuple(_STAGES)
    suppressed: tuple[int, ...] = ()
    """Tokens that are never chosen."""
    given: frozenset[str] = frozenset()
    """The options that a user set. They act even if the file's sequence or Mirostat leaves them out."""

    @classmethod
    def of_file(cls, file: GGUFFile) -> "Sampling":
        sampling = cls()
        if KEY_PREFIX + "suppress_tokens" in file.metadata:
            tokens = read_array(file, "suppress_tokens", {int})
            sampling = cls(suppressed=tuple(token for token in tokens if 0 <= token < 1 << 31))
        for key in file.metadata:
            if key.startswith(_PREFIX):
                sampling = _with_stored(sampling, file, key)
        return sampling

    def but(self, options: Mapping[str, Any]) -> "Sampling":
        """With the user's options. None leaves one as it is."""
        if strays := options.keys() - OPTIONS:
            known = ", ".join(["max_tokens", *OPTIONS, "draft_max"])
            raise ArgumentError(f"There is no option {min(strays)}. Use {known}.")
        given = {name: value for name, value in options.items() if value is not None}
        names = self.given.union(given)
        if "samplers" in given:
            given["sequence"] = _sequence(given.pop("samplers"))
        return replace(self, **given, given=names)

    @property
    def stages(self) -> list[str]:
        stages = ["temperature"] if self.mirostat else list(self.sequence)
        if "samplers" in self.given and not self.mirostat:
            return stages
        missing = [stage for stage, option in _STAGES.items() if option in self.given and stage not in stages]
        return [*missing[:-1], *stages, "temperature"] if "temperature" in missing else [*missing, *stages]

    def __post_init__(self) -> None:
        check_number("The temperature", self.temperature, 0)
        check_number("top-k", self.top_k, 0, whole=True)
        check_number("top-p", self.top_p, 0, 1)
        check_number("min-p", self.min_p, 0, 1)
        check_number("The repeat penalty", self.repeat_penalty, 0.001, 1000)
        check_number("repeat-last-n", self.repeat_last_n, -1, whole=True)
        check_number("xtc-probability", self.xtc_probability, 0, 1)
        check_number("xtc-threshold", self.xtc_threshold, 0, 1)
        check_number("mirostat", self.mirostat, 0, 2, whole=True)
        check_number("Mirostat's tau", self.mirostat_tau, 0, 1000)
        check_number("Mirostat's eta", self.mirostat_eta, 0, 1000)
        check_number("typical-p", self.typical_p, 0, 1)
        check_number("top-n-sigma", self.top_n_sigma, -1000, 1000)
        check_number("dynatemp-range", self.dynatemp_range, 0, 1000)
        check_number("dynatemp-exp", self.dynatemp_exponent, 0, 1000)
        check_number("dry-multiplier", self.dry_multiplier, 0, 1000)
        check_number("dry-base", self.dry_base, 0, 50)
        check_number("dry-allowed-length", self.dry_allowed_length, 0, 1000, whole=True)
        check_number("dry-penalty-last-n", self.dry_penalty_last_n, -1, whole=True)
        breakers = self.dry_sequence_breakers
        is_list = isinstance(breakers, list | tuple) and len(breakers) <= _MOST_BREAKERS
        if not (is_list and all(isinstance(one, str) and len(one) <= 64 for one in breakers)):
            raise ArgumentError(
                f"DRY's sequence breakers are unusable. Give a list of at most {_MOST_BREAKERS} texts, of 64 "
                "characters at most."
            )
        if self.seed is not None:
            check_number("The seed", self.seed, 0, whole=True)


def _sequence(names: str | Sequence[str]) -> tuple[str, ...]:
    """From a list of names, or from one text of names or of llama.cpp's letters."""
    if isinstance(names, str) and set(names) <= _LETTERS.keys() and names not in _SPELLINGS:
        names = [_LETTERS[letter] for letter in names]
    text = names if isinstance(names, str) else ";".join(map(str, names))
    words = [
        word for word in re.split("[;,]", re.sub(r"[\s_-]", "", text.lower())) if word not in _IDLE_STAGES
    ]
    if strays := [word for word in words if word not in _SPELLINGS]:
        raise ArgumentError(
            f"There is no sampler {strays[0][:40]!r}. Give any of {', '.join(_STAGES)}, infill."
        )
    check_number("The number of samplers", len(words), 0, _MOST_STAGES, whole=True)
    return tuple(_SPELLINGS[word] for word in words)


def _with_stored(sampling: Sampling, file: GGUFFile, key: str) -> Sampling:
    name = key.removeprefix(_PREFIX)
    if name == "sequence":
        try:
            return replace(sampling, sequence=_sequence(file.get(key, str)) or sampling.sequence)
        except ArgumentError:
            raise unhonoured(file, key) from None
    if name not in _STORED:  # a suggestion, which llama.cpp does not take either
        _LOG.warning("%s suggests %s, a sampling setting that quantkit lacks.", file.path, key[:120])
        return sampling
    option, value = _STORED[name], float(f"{file.get(key, float):.7g}")  # as it was before float32
    if math.isfinite(value):  # publishers write "off" as any value out of range, such as a top-k of -1
        if option in ("temperature", "top_k", "min_p", "xtc_probability"):
            value = max(value, 0.0)
        elif option in ("top_p", "xtc_threshold"):
            value = min(value, 1.0)
    is_count = type(getattr(Sampling, option)) is int and value.is_integer()
    changes: dict[str, Any] = {option: int(value) if is_count else value}
    try:
        return replace(sampling, **changes)
    except ArgumentError as error:
        raise FormatError(
            f"{file.path}: metadata key {key} is unusable. {error} Use `quantkit edit`."
        ) from None
