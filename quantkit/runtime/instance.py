"""A model that has been checked, and is placed and loaded when it is first needed."""

import gc
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import tee
from typing import TYPE_CHECKING, Any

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
from quantkit.models.draft_head import WithHead
from quantkit.models.pooling import pooled
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, pages_for
from quantkit.runtime.devices.device import Capacity, Device, Floats
from quantkit.runtime.draft_files import (
    check_vocabularies,
    draft_settings,
    footprint_of,
    head_of,
    is_head_file,
    recording_of,
    with_head_from,
)
from quantkit.runtime.draft_head import HeadRunner
from quantkit.runtime.images.tokens import ImageToken, outside_images
from quantkit.runtime.loading import announce, can_offload, check_room, new_device, new_plan, unfit_gpu
from quantkit.runtime.options.drafting import HEAD
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.caches import CacheSizes, check_cache_types
from quantkit.runtime.placement.hardware import Memory, gpus_for, host_memory
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.offload import with_offload
from quantkit.runtime.placement.placer import Placer
from quantkit.runtime.placement.recoding import recoded_matrices
from quantkit.runtime.plan import Plan
from quantkit.runtime.prefixes import open_archive

if TYPE_CHECKING:
    from quantkit.vision.projector import Projector

_LOG = logging.getLogger("quantkit")


class Instance:
    """Construction checks the whole model and loads nothing; `load` or the first use does."""

    def __init__(
        self,
        file: GGUFFile,
        settings: Settings,
        projector: "Projector | str" = "",
        draft: GGUFFile | None = None,
    ) -> None:
        """In place of a projector, it may be told why there is none. `draft` is a model, or a head."""
        self.draft_file, self.drafting = draft, settings.drafting
        self.file = file = with_head_from(file, draft) if draft and is_head_file(draft) else file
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
        self._add_drafters()
        self.vision, self.why_no_images = None, "Give its projector with --mmproj FILE."
        if isinstance(projector, str):
            self.why_no_images = projector or self.why_no_images
        else:  # Pillow takes long to import
            from quantkit.runtime.vision import Vision

            self.vision = Vision(projector, settings, self.context)
            self.architecture = self.vision.into(self.architecture)
        whole = WithHead(self.architecture, self._head) if self._head else self.architecture
        self.recording = Recording(whole, self.ops, range(self.architecture.layer_count))
        if unused := sorted(file.tensors.keys() - self.ops.used):
            raise UnsupportedError(
                f"{file.path} has {len(unused)} tensor(s), such as {unused[0]}, that quantkit's "
                f"{file.architecture} does not use, so its output would be wrong. Use a plain "
                f"{file.architecture} model, or the tool that made this one."
            )
        check_cache_types(file, self.recording.nodes, settings)
        self.taps: dict[str | tuple[str, int], Callable[[Floats], None]] = {}
        """See `Plan`. Add them before loading."""
        self._least_rows = self.vision.least_rows if self.vision else 0
        self.caches = CacheSizes(self.recording.nodes, settings, self._least_rows)
        self.state_bytes, self.state_slots = self.caches.state_bytes, self.caches.state_slots
        self._uses_gpu = False
        self._lock = ForkSafeLock()

    def _add_drafters(self) -> None:
        draft, self._head = self.draft_file, None
        self.draft_model: Instance | None = None
        self.head: HeadRunner | None = None
        """Once it is loaded."""
        if draft and not is_head_file(draft):
            check_vocabularies(self.file, draft)
            if not self.pooling:
                self.draft_model = Instance(draft, draft_settings(self._settings, draft, self.context))
                self.draft_model.check_generates()
        elif draft or self.drafting.allows(HEAD):
            if draft:
                self.ops.skip(f"blk.{self.architecture.layer_count}.")
            self._head = head_of(self.file, self.architecture, self.ops, self.drafting)

    def _drafting_bytes(self, *, on_gpu: bool) -> int:
        """What the recording leaves out: all of a draft model, or the work buffers of the head's steps."""
        model: Instance = self.draft_model or self
        capacity = model.caches.capacity(pages_for(model.context), GPU_ROWS if on_gpu else CPU_ROWS)
        if self._head:
            return footprint_of(self.file, recording_of(self._head, self.ops), capacity, on_gpu).work_bytes
        is_absent = on_gpu and not model._settings.placement_options.allows_gpu
        return 0 if is_absent else footprint_of(model.file, model.recording, capacity, on_gpu).total

    def _with_drafting(self, memory: Memory) -> Memory:
        size = self._drafting_bytes(on_gpu=(on_gpu := memory.device != CPU))
        row_bytes = size / (GPU_ROWS if on_gpu else CPU_ROWS) if self._head and not self.draft_model else 0
        return replace(memory, overhead=memory.overhead + size, row_bytes=row_bytes)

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
        if (self._head or self.draft_model) and not (layers and layers.start):
            host = self._with_drafting(host)
            gpus = (self._with_drafting(gpu) if self._head or not n else gpu for n, gpu in enumerate(gpus))
        return Placer(self.file, self.recording, self._settings, host, gpus, part, self._least_rows)

    def offloaded(self, placer: Placer, layout: Placement) -> Placement:
        """With streaming and a cache of experts, as far as there is room for them."""
        reserved = dict([self.vision.home_in(layout)]) if self.vision else {}
        return with_offload(placer, layout, self.context, reserved, may_cache=not self.taps)

    def new_device(
        self,
        choice: Choice | None = None,
        capacity: Capacity | None = None,
        mapped: Collection[str] = (),
        recoded: Collection[str] = (),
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
        return new_device(choice, Weights(self.file), capacity, self._settings, mapped, recoded)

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
        offloaded = self.offloaded(placer, layout)
        if offloaded is not layout and can_offload(self.file, offloaded, self._settings):
            try:
                plan = self._plan_of(offloaded, placer.recording)
            except DeviceMemoryError as error:  # the system may also limit pinned memory
                _LOG.warning("The CPU alone computes with the weights in RAM. %s", str(error))
            else:
                if offloaded.streamed and placer.is_whole:
                    self.caches = self.caches.for_steps(offloaded.capacity.rows)
                return plan, offloaded
            gc.collect()  # what was loaded holds the card's memory in cycles
        return self._plan_of(layout, placer.recording), layout

    def _plan_of(self, layout: Placement, part: Recording) -> Plan:
        self._uses_gpu = layout.used != [CPU]
        if self.vision:
            self.vision.settle(layout)
        announce(layout, part, self._settings)
        weights = Weights(self.file)
        mapped, recoded = layout.mapped(weights), recoded_matrices(layout, weights, self._settings)
        try:
            devices = {
                name: self.new_device(self._settings.choice_for(name), layout.capacity, mapped, recoded)
                for name in dict.fromkeys([*layout.used, *layout.homes])
            }
            ranges = [(devices[name], layers) for name, layers in layout.ranges()]
            elsewhere = {tensor: devices[name] for tensor, name in layout.elsewhere.items()}
            options: dict[str, Any] = {"embed": part.hidden is None, "head": part.has_head}
            head = HeadRunner(self._head, self.ops) if self._head and part is self.recording else None
            options |= {"taps": self.taps, "final": head.see if head else None}
            plan = new_plan(layout, devices)(self.architecture, self.ops, ranges, elsewhere, **options)
            if head:
                head.load(ranges[-1][0], elsewhere)
            self.head = head
            return plan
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
        if self.draft_model:
            self.draft_model.load()

    @property
    def is_exact(self) -> bool:
        """Whether a row's bits are known not to depend on its step. Other ranks may have GPUs."""
        is_here = isinstance(self.loaded_plan(), Plan)
        return is_here and not self._uses_gpu and self._settings.choice != Choice("reference")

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
        return CacheManager(
            runner, page_count, self.state_slots, windows, archive, self.head, one_user=one_user
        )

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
