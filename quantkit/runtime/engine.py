"""A model on its devices, computing one sequence and reusing whatever prefix of it is cached."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import tee
from typing import TYPE_CHECKING

import numpy as np

from quantkit.errors import (
    ArgumentError,
    ContextFullError,
    DeviceError,
    DeviceMemoryError,
    NumericError,
    UnsupportedError,
)
from quantkit.forking import ForkSafeLock
from quantkit.format import GGUFFile
from quantkit.graph import Ops
from quantkit.graph.recording import Recording
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice, best_choice
from quantkit.models import architecture_of
from quantkit.models.config import Config
from quantkit.models.pooling import pooled
from quantkit.reference.types import type_named
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.pages import common_length
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, pages_for
from quantkit.runtime.devices.device import Capacity, Device, Floats
from quantkit.runtime.images.tokens import ImageToken, outside_images
from quantkit.runtime.loading import announce, check_room, new_device, unfit_gpu
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.caches import CacheSizes
from quantkit.runtime.placement.hardware import Memory, gpus_for, host_memory
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.placer import Placer
from quantkit.runtime.plan import Plan
from quantkit.runtime.prefixes import open_archive

if TYPE_CHECKING:
    from quantkit.vision.projector import Projector

_LOG = logging.getLogger("quantkit")
_OWN = "own"  # the name of the engine's sequence, and of its tenant
_FEWER = 8


class Engine:
    """Construction checks the whole model and loads nothing; `load` or the first use does."""

    def __init__(self, file: GGUFFile, settings: Settings, projector: "Projector | str" = "") -> None:
        """In place of a projector, it may be told why there is none."""
        self.file = file
        self._settings = settings
        build = architecture_of(file)
        config = Config(file, settings)
        self.trained_context = config.count("context_length")
        self.ops = Ops(file)
        self.architecture, self.pooling = pooled(build(config, self.ops), config, self.ops, settings.pooling)
        """With a pooling, a step gives final hidden states in place of logits, for an `Embedder`."""
        self.context = config.context  # which an encoder's positions may have lowered
        self.reach = (
            config.reach if self.context == settings.context_for(self.trained_context) else self.context
        )
        self.vision, self.why_no_images = None, "Give its projector with --mmproj FILE."
        if isinstance(projector, str):
            self.why_no_images = projector or self.why_no_images
        else:  # Pillow takes long to import
            from quantkit.runtime.vision import Vision

            self.vision = Vision(projector, settings, self.context)
            self.architecture = self.vision.into(self.architecture)
        self.recording = Recording(self.architecture, self.ops, range(self.architecture.layer_count))
        if unused := sorted(file.tensors.keys() - self.ops.used):
            raise UnsupportedError(
                f"{file.path} has {len(unused)} tensor(s), such as {unused[0]}, that quantkit's "
                f"{file.architecture} does not use, so its output would be wrong. Use a plain "
                f"{file.architecture} model, or the tool that made this one."
            )
        self._check_cache_types()
        self.taps: dict[str | tuple[str, int], Callable[[Floats], None]] = {}
        """See `Plan`. Add them before loading."""
        self._least_rows = self.vision.least_rows if self.vision else 0
        self.caches = CacheSizes(self.recording.nodes, settings, self._least_rows)
        self.state_bytes, self.state_slots = self.caches.state_bytes, self.caches.state_slots
        self._growing: list[int] | None = None
        self._compared = 0
        """So many tokens of `_growing` are known to be those of the engine's sequence."""
        self._most_logit_rows = GPU_ROWS
        self._uses_gpu = False
        self._lock = ForkSafeLock()

    def _check_cache_types(self) -> None:
        capacity, caches = (
            self._settings.capacity(1),
            [node.cache for node in self.recording.nodes if node.cache],
        )
        for cache in caches:
            for flag, name, size in (
                ("-ctk", capacity.key_type, cache.key_size),
                ("-ctv", capacity.value_type, cache.value_size),
            ):
                if size % (block := type_named(name).block_size):
                    raise ArgumentError(
                        f"{flag} {name} needs heads of a multiple of {block} values, and those of "
                        f"{self.file.path} have {size}. Use f16."
                    )
        is_latent = caches and not any(cache.value_size for cache in caches)
        if is_latent and self._settings.cache_type_v and capacity.value_type != capacity.key_type:
            raise ArgumentError(
                f"{self.file.path} keeps keys and values in one latent cache, whose type -ctk sets. "
                "Give -ctv the same type, or leave it out."
            )

    def placer(
        self, gpus: Iterable[Memory] | None = None, host: Memory | None = None, layers: range | None = None
    ) -> Placer:
        """For the memory that is free now, or that the settings describe; and for all layers, or a rank's."""
        gpus = gpus_for(self._settings) if gpus is None else gpus
        host, part = host or host_memory(self._settings.ram), None
        if layers is not None:
            is_last = layers.stop == self.architecture.layer_count
            part = Recording(self.architecture, self.ops, layers, embed=layers.start == 0, head=is_last)
        if self.vision and not (layers and layers.start):
            host = replace(host, overhead=host.overhead + self.vision.host_bytes)
        return Placer(self.file, self.recording, self._settings, host, gpus, part, self._least_rows)

    def new_device(
        self, choice: Choice | None = None, capacity: Capacity | None = None, mapped: Collection[str] = ()
    ) -> Device:
        """By default it has a slot of state for each page, so as many sequences as `first_step` can start."""
        choice = choice or self._settings.choice or best_choice(self._prove_whole)
        rows = CPU_ROWS if choice.ordinal is None else GPU_ROWS
        pages = pages_for(self.context)
        whole = (
            self.caches.capacity(pages)
            if self.caches.sees_all
            else replace(self._settings.capacity(pages), rows=rows)
        )
        capacity = capacity or replace(whole, state_slots=min(pages, rows))
        return new_device(choice, Weights(self.file), capacity, self._settings.threads, mapped)

    def _prove_whole(self, choice: Choice) -> None:
        from quantkit.runtime.devices.gpu.proof import prove_segments

        ((_, segment),) = self.recording.cut(dict.fromkeys(range(self.architecture.layer_count + 1), 0), {})
        prove_segments(
            choice, Weights(self.file), [segment], replace(self._settings.capacity(1), rows=GPU_ROWS)
        )

    @cached_property
    def _plan(self) -> Runner:
        try:
            return self.plan_on(gpus_for(self._settings))[0]
        except DeviceError as error:  # another program took the memory meanwhile, or the card has failed
            if self._settings.insists_on_gpu or self._settings.placement_options.needs_gpu:
                raise
            _LOG.warning("Using the CPU. %s", str(error))
        return self.plan_on(())[0]

    def plan_on(
        self, gpus: Iterable[Memory], host: Memory | None = None, layers: range | None = None
    ) -> tuple[Plan, Placement]:
        """Loads what `placer` places, leaving out the GPUs that fail their trials."""
        gpus, offered = tee(gpus)
        placer = self.placer(offered, host, layers)
        check_room(self.file, layout := placer.place(self.context), placer, self._settings)
        if unfit := unfit_gpu(self.file, layout, placer, self._settings):
            return self.plan_on((gpu for gpu in gpus if gpu.device != unfit), host, layers)
        self._uses_gpu = layout.used != [CPU]
        if self.vision:
            self.vision.settle(layout)
        return self._plan_of(layout, placer.recording), layout

    def _plan_of(self, layout: Placement, part: Recording) -> Plan:
        announce(layout, part, self._settings)
        mapped = layout.mapped(Weights(self.file))
        try:
            devices = {
                name: self.new_device(self._settings.choice_for(name), layout.capacity, mapped)
                for name in dict.fromkeys([*layout.used, *layout.homes])
            }
            ranges = [(devices[name], layers) for name, layers in layout.ranges()]
            elsewhere = {tensor: devices[name] for tensor, name in layout.elsewhere.items()}
            ends = {"embed": part.hidden is None, "head": part.has_head}
            return Plan(self.architecture, self.ops, ranges, elsewhere, taps=self.taps, **ends)
        except MemoryError as error:
            raise ArgumentError(
                f"There is not enough memory for {self.file.path} with a context of {self.context:,} tokens. "
                "Use a smaller context (-c) or model."
            ) from error

    def run_through(self, runner: Runner) -> None:
        """In place of loading every layer here."""
        self._plan = runner

    def load(self) -> None:
        with self._lock:
            _ = self._plan

    def loaded_plan(self) -> Runner:
        self.load()
        return self._plan

    def new_cache(self, *, one_user: bool = False) -> CacheManager:
        """It takes over the devices' pages and slots, so nothing else may compute through the engine."""
        runner = self.vision.around(self._plan) if self.vision else self._plan
        files = [self.file, self.vision.projector.file] if self.vision else [self.file]
        archive = open_archive(files, self.recording, self._settings, runner)
        page_count = self.caches.capacity(pages := pages_for(self.context)).page_count
        windows = self.caches.windows(pages)
        return CacheManager(runner, page_count, self.state_slots, windows, archive, one_user=one_user)

    @cached_property
    def _cache(self) -> CacheManager:
        return self.new_cache(one_user=True)

    def for_generating(self) -> "Engine":
        """Itself, or for a decoder that pools in this process, a second engine that does not."""
        if self.pooling and self.pooling.is_optional and isinstance(self.loaded_plan(), Plan):
            projector = self.vision.projector if self.vision else self.why_no_images
            return Engine(self.file, replace(self._settings, pooling="none"), projector)
        self.check_generates()
        return self

    def check_generates(self) -> None:
        if self.pooling:
            raise ArgumentError(
                f"{self.file.path} makes vectors or scores here, and cannot generate text. Use "
                "`quantkit embed`, model.embed or model.rerank; or a chat model. A decoder generates with "
                "--pooling none."
            )

    def check_logits(self, logits: Floats) -> None:
        if not np.isfinite(logits).all():
            if self._uses_gpu:
                raise NumericError(
                    f"{self.file.path} gave logits that are NaN or infinite. Its weights are damaged, or the "
                    "GPU has failed: run `quantkit inspect --check` and `quantkit doctor`."
                )
            raise NumericError(
                f"{self.file.path} gave logits that are NaN or infinite. Its weights are probably "
                "damaged: scan them with `quantkit inspect --check`."
            )

    def check(self, tokens: list[int], known: int = 0) -> None:
        """The first `known` ids have been checked before."""
        if len(tokens) > self.context:
            raise ContextFullError(
                f"The input has {len(tokens):,} tokens, but the context holds {self.context:,}. "
                "Shorten it, or use a larger context (-c)."
            )
        others = (token for token in tokens[known:] if not 0 <= token < self.architecture.vocabulary)
        if strays := [token for token in others if not isinstance(token, ImageToken)]:
            raise ArgumentError(
                f"Token {strays[0]} is not in the vocabulary of {self.file.path}. "
                f"Use ids from 0 to {self.architecture.vocabulary - 1:,}."
            )

    def step_end(self, tokens: Sequence[int], stop: int) -> int:
        """`stop`, or less if a step cannot end there."""
        return outside_images(tokens, stop) if self.vision and self.vision.least_rows else stop

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()

    def begin(self, tokens: list[int], marks: Sequence[int] = ()) -> int:
        """Start on a growing list, and give how many of its tokens need no computing. See `CacheManager`."""
        with self._lock:
            self._growing = None
            return len(self._resume(tokens, marks, growing=True))

    def next_logits(self, tokens: list[int], *, growing: bool = False) -> Floats:
        """The logits that follow `tokens`. A `growing` list is only ever appended to, and compared once."""
        logits: Floats = self.logits_through(tokens, [], growing=growing)[0]
        return logits

    def logits_through(self, tokens: list[int], draft: list[int], *, growing: bool = False) -> Floats:
        """Like `next_logits`, with a further row for each token of a draft of what may follow."""
        with self._lock:
            cached = self._resume(tokens, growing=growing)
            while len(tokens) + len(draft) - len(cached) > self._plan.rows:
                stop = self.step_end(tokens, min(len(cached) + self._plan.rows, len(tokens) - 1))
                assert stop > len(cached), "the plan's steps must hold a whole image"
                self._advance(tokens[len(cached) : stop], 0)
            logits = self._advance(tokens[len(cached) :] + draft, 1 + len(draft), len(draft))
            self._compared = len(tokens)
        return logits

    def _resume(self, tokens: list[int], marks: Sequence[int] = (), *, growing: bool) -> list[int]:
        """Gives the sequence's computed tokens, which lack at least the last, for its logits."""
        cache, last = self._cache, len(tokens) - 1
        cache.recover()
        if tokens is self._growing and _OWN in cache:
            cached = cache.tokens(_OWN)
            kept = min(common_length(tokens, cached, self._compared), last)
            self.check(tokens, kept)
            if kept == len(cached) or cache.rewind(_OWN, kept):
                self._compared = len(cached)
                return cached
        self.check(tokens)
        self._restart(tokens, len(tokens), last, marks)
        self._compared = len(cached := cache.tokens(_OWN))
        self._growing = tokens if growing else None
        return cached

    def _restart(self, tokens: list[int], prompt_length: int, most: int, marks: Sequence[int] = ()) -> None:
        self._growing = None
        if _OWN in self._cache:
            self._cache.end(_OWN)
        self._cache.begin(_OWN, _OWN, tokens, prompt_length, most, marks)

    def all_logits(self, tokens: list[int]) -> Floats:
        self.check(tokens)
        with self._lock:
            self._cache.clear()
            self._reach(tokens, 0)
            return self._new_logits(tokens, 0)

    def logits_in_pieces(self, tokens: list[int], first: int) -> Iterator[Floats]:
        """The logits of the rows from `first` on, from an empty cache. No other call may come in between."""
        self.check(tokens)
        with self._lock:
            self._cache.clear()
            self._reach(tokens, first)
        for start in range(first, len(tokens), CPU_ROWS):
            with self._lock:
                piece = self._new_logits(tokens[: start + CPU_ROWS], start)
            yield piece
            del piece  # before the next is made

    def _reach(self, tokens: list[int], length: int) -> None:
        self._restart(tokens, 0, length)
        for start in range(len(self._cache.tokens(_OWN)), length, self._plan.rows):
            self._advance(tokens[start : min(start + self._plan.rows, length)], 0)

    def _new_logits(self, tokens: list[int], start: int) -> Floats:
        """Those of the rows from `start` on, up to which the sequence has been computed."""
        logits, first = np.empty((len(tokens) - start, self.architecture.vocabulary), np.float32), start
        while first < len(tokens):
            rows = min(len(tokens) - first, self._plan.rows, self._most_logit_rows)
            try:
                logits[first - start :][:rows] = self._advance(tokens[first : first + rows], rows)
                first += rows
            except DeviceMemoryError:  # a GPU is filled with room for only a few rows of logits
                if rows < _FEWER:
                    raise
                self._most_logit_rows = rows // _FEWER
                self._reach(tokens, first)  # the failure ended the sequence
        return logits

    def _advance(self, part: list[int], wanted: int, drafted: int = 0) -> Floats:
        """Run the next step, for the logits of its last `wanted` rows."""
        if wanted:
            self.check_generates()
        logits = self._cache.run({_OWN: part}, range(len(part) - wanted, len(part)), drafted)
        self.check_logits(logits)
        return logits
