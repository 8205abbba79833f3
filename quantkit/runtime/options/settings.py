"""How a model is to be run. Checked before any file is opened or fetched."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from quantkit.checks import (
    CACHE_TYPES,
    MAX_CONTEXT,
    MAX_IMAGE_TOKENS,
    MAX_SNAPSHOTS,
    MAX_THREADS,
    POOLINGS,
    check_number,
)
from quantkit.errors import ArgumentError, DeviceError
from quantkit.graph.rope import SCALINGS
from quantkit.kernels.backends import Choice, named_choice
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.options import rules
from quantkit.runtime.options.adapters import Lora, ScaledAdapter, parse_adapters
from quantkit.runtime.options.drafting import Drafting

_LEAST_CONTEXT = 4096  # without -c. `fitting.py` grows it
_SNAPSHOTS_EACH = 8
_MOST_SNAPSHOTS_EACH = 32  # llama.cpp's default, for when only their memory is given
_SNAPSHOT_BYTES = 1 << 30


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    backend: str = "auto"
    context: int | None = None
    threads: int | None = None
    rope_scaling: str | None = None
    rope_scale: float | None = None
    yarn_orig_ctx: int | None = None
    rope_freq_base: float | None = None
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    gpu_layers: int | str | None = None
    cpu_moe: bool = False
    n_cpu_moe: int | None = None
    tensor_split: str | Sequence[float] | None = None
    override_tensor: str | Iterable[str] | Mapping[str, str] | None = None
    placement: str | os.PathLike[str] | None = None
    rank_split: str | Sequence[float] | None = None
    ram: int | None = None
    vram: Sequence[int] | None = None
    """With either, they describe a machine to plan for, which has only the GPUs of `vram`."""
    threads_batch: int | None = None
    """For prompts."""
    ctx_checkpoints: int | None = None
    cache_ram: int | None = None
    """In MiB; -1 for no limit."""
    swa_full: bool = False
    prompt_cache: str | os.PathLike[str] | None = None
    cache_disk: int | None = None
    """In MiB; -1 for no limit."""
    parallel: int = 1
    """How many sequences are computed at once."""
    mmproj: str | os.PathLike[str] | bool = False
    """A projector's file, or whether to look for one."""
    image_max_tokens: int | None = None
    pooling: str | None = None
    """One of POOLINGS, or auto for the file's. With None, a decoder generates text if it can."""
    lora: Lora = None
    """An engine does not apply these: its file must come from `with_adapters`."""
    drafting: Drafting = field(default_factory=lambda: Drafting(loads_head=False))
    op_offload: bool = True
    """Whether prompts may stream the CPU's weights to a GPU."""
    moe_cache_mib: int | None = None
    """Of VRAM for the CPU's most chosen experts. With None, what is spare, for those that we placed."""
    fit_target: int | str | Sequence[int] | None = None
    """The MiB to leave free on every GPU, or on each."""

    def __post_init__(self) -> None:
        choice = self.choice
        if self.context is not None:
            check_number("The context", self.context, 0, MAX_CONTEXT, whole=True)
        for threads in [count for count in (self.threads, self.threads_batch) if count is not None]:
            check_number("The thread count", threads, 1, MAX_THREADS, whole=True)
            if choice == Choice("reference"):
                raise ArgumentError(
                    "The reference backend has no threads of its own. Leave the thread count out."
                )
        if self.ctx_checkpoints is not None:
            check_number("The number of snapshots", self.ctx_checkpoints, 0, MAX_SNAPSHOTS, whole=True)
        if self.cache_ram is not None:
            check_number("The memory for snapshots, in MiB,", self.cache_ram, -1, whole=True)
        if self.moe_cache_mib is not None:
            check_number("The cache of experts, in MiB,", self.moe_cache_mib, 0, whole=True)
        if not isinstance(self.op_offload, bool):
            raise ArgumentError(f"op_offload is {self.op_offload!r:.60}. Give True or False.")
        if self.pooling is not None and str(self.pooling).lower() not in ("auto", *POOLINGS):
            raise ArgumentError(f"There is no pooling {self.pooling!r}. Use one of: {', '.join(POOLINGS)}.")
        if not isinstance(self.mmproj, str | os.PathLike | bool):
            raise ArgumentError(f"mmproj is {self.mmproj!r:.60}. Give a projector's path, or False for none.")
        if self.image_max_tokens is not None:
            check_number(
                "The most tokens of an image", self.image_max_tokens, 1, MAX_IMAGE_TOKENS, whole=True
            )
        self._check_rope()
        _ = self.prefix_folder
        _ = self.rank_shares, self.adapters, self.left_free(0)
        for name in (self.cache_type_k, self.cache_type_v):
            if name is not None and str(name).lower() not in CACHE_TYPES:
                raise ArgumentError(
                    f"There is no KV cache type {name!r}. Use one of {', '.join(CACHE_TYPES)}."
                )
        if self.placement_options.needs_gpu and choice and choice.ordinal is None:
            raise ArgumentError(
                "The placement asks for a GPU, but the device or backend is the CPU's. Leave one of them out."
            )
        if self.insists_on_gpu and not self.placement_options.allows_gpu:
            raise ArgumentError(
                "With -ngl 0 nothing runs on a GPU, but the device or backend asks for one. Drop one of them."
            )
        if self.placement_options.tensor_split and self.placement_options.gpu_layers == 0:
            raise ArgumentError("With -ngl 0 there are no layers for --tensor-split to share out. Drop one.")
        if not self.is_described:
            self._check_gpu()

    def _check_rope(self) -> None:
        if self.rope_scaling is not None and str(self.rope_scaling).lower() not in SCALINGS:
            raise ArgumentError(
                f"There is no RoPE scaling {self.rope_scaling!r}. Use one of: {', '.join(SCALINGS)}."
            )
        if self.rope_scale is not None:
            check_number("The RoPE scale", self.rope_scale, 0.001, MAX_CONTEXT)
        if self.rope_freq_base is not None:
            check_number("The RoPE base", self.rope_freq_base, 1.001, 10**15)
        if self.yarn_orig_ctx is not None:
            check_number("YaRN's original context", self.yarn_orig_ctx, 1, MAX_CONTEXT, whole=True)

    def _check_gpu(self) -> None:
        if self.choice and self.insists_on_gpu:
            self.choice.open_gpu()
        elif self.placement_options.needs_gpu:
            first = next(
                (index for index, share in enumerate(self.placement_options.tensor_split or ()) if share), 0
            )
            try:
                Choice("cuda", first).open_gpu()
            except DeviceError as error:
                raise DeviceError(f"The placement (-ngl, -ts or a rule) needs a GPU. {error}") from error

    @cached_property
    def choice(self) -> Choice | None:
        """None if it is left to us."""
        return named_choice(self.device, self.backend)

    @cached_property
    def adapters(self) -> tuple[ScaledAdapter, ...]:
        return parse_adapters(self.lora)

    def choice_for(self, device: str) -> Choice:
        """The kernels for `cpu` or `cuda:N`."""
        if device == rules.CPU:
            return self.choice if self.choice and not self.insists_on_gpu else Choice("cpu")
        return Choice(self.choice.backend if self.choice else "cuda", int(device.partition(":")[2]))

    @property
    def insists_on_gpu(self) -> bool:
        return self.choice is not None and self.choice.ordinal is not None

    @property
    def only_gpu(self) -> int | None:
        """The ordinal, if one was named."""
        return self.choice.ordinal if self.choice and ":" in str(self.device) else None

    @property
    def rank_shares(self) -> tuple[float, ...] | None:
        return None if self.rank_split is None else rules.parse_rank_split(self.rank_split)

    def left_free(self, ordinal: int) -> int:
        """The bytes of that GPU that nothing may be planned for."""
        sizes = () if self.fit_target is None else _parse_fit_target(self.fit_target)
        return sizes[0] << 20 if len(sizes) == 1 else sum(sizes[ordinal : ordinal + 1]) << 20

    @property
    def is_described(self) -> bool:
        return self.ram is not None or self.vram is not None

    @cached_property
    def placement_options(self) -> rules.PlacementOptions:
        """Options outrank the placement file, and their rules come first."""
        stored = rules.PlacementOptions()
        if self.placement is not None:
            from quantkit.runtime.options.rules_file import read_placement_options

            if not isinstance(self.placement, str | os.PathLike):
                raise ArgumentError(f"placement is {self.placement!r}. Give the path of a YAML file.")
            stored = read_placement_options(Path(self.placement))
        layers, split, overrides = self.gpu_layers, self.tensor_split, self.override_tensor
        moe_layers = rules.cpu_moe_layers(self.cpu_moe, self.n_cpu_moe)
        return rules.PlacementOptions(
            stored.gpu_layers if layers is None else rules.parse_gpu_layers(layers),
            stored.tensor_split if split is None else rules.parse_tensor_split(split),
            stored.cpu_moe_layers if moe_layers is None else moe_layers,
            rules.parse_overrides(() if overrides is None else overrides) + stored.rules,
        )

    @cached_property
    def prefix_folder(self) -> Path | None:
        if self.cache_disk is not None:
            check_number("The disk space for prefixes, in MiB,", self.cache_disk, -1, whole=True)
        if self.prompt_cache is None and self.cache_disk:
            raise ArgumentError(
                "--cache-disk limits the prefixes on disk. Give their folder with --prompt-cache."
            )
        if self.prompt_cache is None or self.cache_disk == 0:
            return None
        if not isinstance(self.prompt_cache, str | os.PathLike) or not str(self.prompt_cache):
            raise ArgumentError(f"The folder for prefixes is {self.prompt_cache!r}. Give a path.")
        from quantkit.runtime.cache.folder import private_folder

        return private_folder(Path(self.prompt_cache).expanduser().absolute())

    def capacity(self, page_count: int) -> Capacity:
        key, value = ((name or CACHE_TYPES[0]).lower() for name in (self.cache_type_k, self.cache_type_v))
        return Capacity(page_count, key_type=key, value_type=value)

    def snapshots(self, size: int) -> int:
        """How many are kept, of so many bytes each."""
        each = self.ctx_checkpoints
        if self.cache_ram is not None and self.cache_ram >= 0:
            each = _MOST_SNAPSHOTS_EACH if each is None else each
            return int(min(each * self.parallel, (self.cache_ram << 20) // size))
        if each is not None or self.cache_ram is not None:
            return int(_SNAPSHOTS_EACH if each is None else each) * self.parallel
        needed = 4 + 2 * self.parallel  # however large they are, or chats would be read again
        return min(_SNAPSHOTS_EACH * self.parallel, max(_SNAPSHOT_BYTES // size, needed))

    def context_for(self, trained: int) -> int:
        return min(_LEAST_CONTEXT, trained) if self.context is None else int(self.context) or trained


def _parse_fit_target(value: int | str | Sequence[int]) -> list[int]:
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    text = ",".join(map(str, items))
    words = [word.strip() for word in re.split("[,/]", text)]
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise ArgumentError(
            f"--fit-target is {value!r:.60}. Give the MiB to leave free, such as 1024 or 2048,0."
        )
    return [int(word) for word in words]
