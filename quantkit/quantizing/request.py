"""What `quantize` and `quantize_model` are asked for. Construction checks the options, and opens no file."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from quantkit.checks import AUTO, CHUNK_SIZE, EFFORTS, MAX_CONTEXT, MAX_THREADS, bytes_of, check_number
from quantkit.errors import ArgumentError
from quantkit.quantizer.mix import MIXED
from quantkit.quantizer.recipes import recipe_named
from quantkit.quantizer.selection import Override, Selection
from quantkit.quantizing.goals import Goal
from quantkit.runtime.options.adapters import Lora

AnyPath: TypeAlias = str | os.PathLike[str]
_DEFAULT_RECIPE = "Q4_K_M"
_LEAST_SHARD = 1024


@dataclass(frozen=True)
class Request:
    """`quantize_model` describes the fields."""

    source: AnyPath
    output: AnyPath | None = None
    type: str | Sequence[str] | None = None
    target_size: int | str | Sequence[int | str] | None = None
    target_bpw: float | Sequence[float] | None = None
    mix: AnyPath | None = None
    save_mix: AnyPath | None = None
    pure: bool = False
    tensor_type: str | Sequence[str] | Mapping[str, str] | None = None
    imatrix: AnyPath | None = None
    calibration: AnyPath | Sequence[AnyPath] | None = None
    effort: str | None = None
    no_compensation: bool = False
    chunks: int | None = None
    chunk_size: int | None = None
    context: int | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    gpu_layers: int | str | None = None
    ram: int | str | None = None
    vram: int | str | Sequence[int | str] | None = None
    lora: Lora = None
    shard_size: int | str | None = None
    dry_run: bool = False
    device: str = AUTO
    backend: str = AUTO
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.output is None and not self.dry_run:
            raise ArgumentError("Missing option '-o' / '--output'.")
        paths = [self.output, self.mix, self.save_mix, self.imatrix]
        for path in [self.source, *(one for one in paths if one is not None), *self.texts]:
            if not isinstance(path, str | os.PathLike):
                raise ArgumentError(f"{path!r:.60} is not a path. Give a string or a Path.")
        for name, number, least, most in (
            ("The number of chunks", self.chunks, 1, 1 << 31),
            ("The chunk size", self.chunk_size, 0, MAX_CONTEXT),
            ("The context", self.context, 0, MAX_CONTEXT),
            ("The thread count", self.threads, 1, MAX_THREADS),
        ):
            if number is not None:
                check_number(name, number, least, most, whole=True)
        if self.shard_bytes is not None and self.shard_bytes < _LEAST_SHARD:
            raise ArgumentError("The shard size is under 1 KiB. Give a unit, as in 4GiB or 800M.")
        if self.effort is not None and str(self.effort).lower() not in EFFORTS:
            raise ArgumentError(f"There is no effort {self.effort!r:.60}. Use one of: {', '.join(EFFORTS)}.")
        self._check_choice_of_types()
        self._check_calibration()

    def _check_choice_of_types(self) -> None:
        kinds = _given(target_size=self.target_size, target_bpw=self.target_bpw, mix=self.mix, type=self.type)
        if self.pure and kinds and "--type" not in kinds:
            kinds.append("--pure")
        if len(kinds) > 1 and (self.mix is not None or "--pure" in kinds):
            raise ArgumentError(f"{kinds[0]} and {kinds[-1]} both choose the types. Drop one.")
        if len(kinds) > 1 and self.output is not None and not os.path.isdir(os.path.expanduser(self.output)):
            raise ArgumentError(
                f"{kinds[0]} and {kinds[1]} both choose the types. Drop one; or for a file of each, give a "
                "folder as the output."
            )
        labels = [goal.label for goal in self.goals]
        if twice := [label for label in labels if labels.count(label) > 1]:
            raise ArgumentError(f"{twice[0]} is asked for twice. Drop one.")

    def _check_calibration(self) -> None:
        if self.imatrix is not None and self.texts:
            raise ArgumentError("--imatrix and --calibration both give the importance. Drop one.")
        if self.imatrix is not None and self.effort and self.level != EFFORTS[0]:
            raise ArgumentError(
                f"--effort {self.level} runs the model on a text, and --imatrix takes its place. Drop one."
            )
        if self.no_compensation and self.level != EFFORTS[0]:
            raise ArgumentError(f"--no-compensation means --effort {EFFORTS[0]}, not {self.level}. Drop one.")
        machine = _given(
            cache_type_k=self.cache_type_k,
            cache_type_v=self.cache_type_v,
            gpu_layers=self.gpu_layers,
            ram=self.ram,
            vram=self.vram,
        )
        if machine and not self.fits_machine:
            raise ArgumentError(f"{machine[0]} applies only to --target-size auto. Add that, or drop it.")
        if not self.fits_machine and len({self.context, self.chunk_size} - {None}) > 1:
            raise ArgumentError("Without --target-size auto, -c is --chunk-size by another name. Drop one.")
        if not self.may_calibrate:
            self.refuse_idle_options()

    def refuse_idle_options(self) -> None:
        """For a command that calibrates nothing."""
        running = {} if self.fits_machine else {"ctx_size": self.context}
        devices = {"device": self.device, "backend": self.backend}
        named = {key: value for key, value in devices.items() if value != AUTO and not self._fits_this_one}
        flags = _given(chunks=self.chunks, chunk_size=self.chunk_size, **running, **named)
        flags += ["--no-compensation"] * (self.no_compensation and self.imatrix is None)
        if flags:
            remedy = "--imatrix takes its place, so drop it" if self.imatrix else "Add that, or drop it"
            raise ArgumentError(f"{flags[0]} applies only to --calibration. {remedy}.")

    @cached_property
    def goals(self) -> list[Goal]:
        """One for each model to write. That of a mix is yet to be given the mix's types."""
        stated = self.tensor_type
        texts = [f"{key}={name}" for key, name in stated.items()] if isinstance(stated, Mapping) else stated
        overrides = [Override.parse(str(text)) for text in _listed(texts)]
        mixed = Selection(MIXED, overrides=overrides)
        if self.mix is not None:
            return [Goal(mixed)]
        targets = [
            Goal(mixed, fits_machine=True) if str(size).lower() == AUTO else Goal(mixed, bytes_of(size))
            for size in _items(self.target_size)
        ]
        for bits in _listed(self.target_bpw):
            check_number("The target in bits per weight", bits, 0, 64)
            targets.append(Goal(mixed, bits_per_weight=float(bits)))
        recipes = [recipe_named(str(name)) for name in _items(self.type) or [_DEFAULT_RECIPE] * (not targets)]
        if self.pure and not all(recipe.base for recipe in recipes):
            raise ArgumentError("COPY has no base type for --pure. Drop one.")
        return [*(Goal(Selection(recipe, self.pure, overrides)) for recipe in recipes), *targets]

    @property
    def fits_machine(self) -> bool:
        return any(goal.fits_machine for goal in self.goals)

    @property
    def _fits_this_one(self) -> bool:
        """Then the device is also the one to fit. For another machine, it is only where calibration runs."""
        return self.fits_machine and self.ram is None and self.vram is None

    @property
    def level(self) -> str:
        return str(self.effort or EFFORTS[0 if self.no_compensation else 1]).lower()

    @property
    def texts(self) -> list[AnyPath]:
        return _listed(self.calibration)

    @property
    def asks_for_calibration(self) -> bool:
        return self.imatrix is None and bool(self.texts or self.effort)

    @property
    def may_calibrate(self) -> bool:
        """Whether the types of a mix or of --tensor-type need it depends on the model."""
        is_open = self.mix is not None or any(goal.may_need_importance for goal in self.goals)
        return self.asks_for_calibration or (is_open and self.imatrix is None)

    @property
    def tokens_in_chunk(self) -> int:
        """0 for the trained context."""
        if self.chunk_size is not None:
            return self.chunk_size
        if self.fits_machine:
            return min(self.context or CHUNK_SIZE, CHUNK_SIZE)
        return CHUNK_SIZE if self.context is None else self.context

    @property
    def shard_bytes(self) -> int | None:
        return None if self.shard_size is None else bytes_of(self.shard_size)

    @property
    def machine(self) -> dict[str, Any]:
        """The arguments of `Settings` that `--target-size auto` plans with."""
        names = ["context", "cache_type_k", "cache_type_v", "gpu_layers"]
        names += ["device", "backend"] * self._fits_this_one
        return {name: getattr(self, name) for name in names} | {
            "ram": None if self.ram is None else bytes_of(self.ram),
            "vram": None if self.vram is None else list(map(bytes_of, _items(self.vram))),
        }


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, Collection) and not isinstance(given, str | bytes) else [given]


def _items(given: Any) -> list[Any]:
    """Commas separate them too."""
    parts = (
        [part.strip() for part in one.split(",")] if isinstance(one, str) else [one] for one in _listed(given)
    )
    return [item for items in parts for item in items]


def _given(**values: object) -> list[str]:
    """The flags of those that have a value."""
    return [f"--{name.replace('_', '-')}" for name, value in values.items() if _listed(value)]
