"""Chooses a layout from the memory at hand and the placement options, reading only the file's headers.

Candidates come from a quick sum of tensor sizes. The devices' own figures then judge each, and what the sum
missed is set aside for the next.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import TypeAlias

from quantkit import graph
from quantkit.checks import MAX_CONTEXT
from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile
from quantkit.graph.derived import source_of
from quantkit.graph.recording import Recording
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS, PAGE, pages_for
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.caches import CacheSizes, caches_of, page_bytes, state_bytes
from quantkit.runtime.placement.hardware import Memory
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.pins import pinned_tensors

_PRECISION = 256


@dataclass
class _Stage:
    """The bytes of a layer or the head, less those that rules have placed."""

    shared: int = 0
    """With the slots of recurrent state."""
    page: int = 0
    window_page: int = 0
    experts: int = 0
    expert_tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Guess:
    homes: Sequence[str]
    cpu_experts: Sequence[str]
    loads: Mapping[str, int]
    with_experts: Collection[str] = ()
    """The GPUs that were given experts which they could do without."""

    def case(self, device: str) -> tuple[str, bool]:
        """Experts need work buffers of their own, so what the sum misses is kept apart for each case."""
        return device, device in self.with_experts


_Reserves: TypeAlias = "Counter[tuple[str, bool]]"


class Placer:
    def __init__(
        self,
        file: GGUFFile,
        whole: Recording,
        settings: Settings,
        host: Memory,
        gpus: Iterable[Memory],
        part: Recording | None = None,
        least_rows: int = 0,
    ) -> None:
        """Places `part`, or else the whole. `gpus` is read beyond its first only if that is too small."""
        self.recording, self.settings, self._options = part or whole, settings, settings.placement_options
        self.weights, self._host = Weights(file), host
        self.caches = CacheSizes(whole.nodes, settings, least_rows)
        self.is_whole = part is None
        self._caches = caches_of(self.recording.nodes)
        self._longest = (
            file.get(f"{file.architecture}.context_length", int) if self.caches.sees_all else MAX_CONTEXT
        )
        own = {source_of(name) for node in self.recording.nodes for name in node.weights}
        self.pins = {
            name: to for name, to in pinned_tensors(self._options, whole, file).items() if name in own
        }
        self._unseen = iter(gpus)
        self._gpus = list(islice(self._unseen, 1))
        self._stages = [_Stage() for _ in range(len(self.recording.layers) + self.recording.has_head)]
        self._pinned: Counter[str] = Counter()
        self._add_up()

    def _add_up(self) -> None:
        counted: set[str] = set()
        capacity = self.caches.capacity(1)
        for node, index in self.recording.stages.items():
            stage = self._stages[index - self.recording.layers.start]
            size = sum(self.weights.form(name).nbytes for name in node.weights if name not in counted)
            counted.update(node.weights)
            if device := self.pins.get(self.recording.tensors.get(node, "")):
                self._pinned[device] += size
            elif isinstance(node, graph.Experts) and self._options.gpu_layers is None:
                stage.experts += size
                stage.expert_tensors += node.weights
            else:
                stage.shared += size
            stage.shared += capacity.state_slots * state_bytes(node)
            if (cache := node.cache) and self._caches[cache] is node:
                stage.page += 0 if cache.window else page_bytes(cache, capacity)
                stage.window_page += page_bytes(cache, capacity) if cache.window else 0

    def _needs(self, pages: int) -> list[int]:
        """Of each stage, less its experts."""
        window_pages = self.caches.capacity(pages).window_page_count or pages
        return [each.shared + pages * each.page + window_pages * each.window_page for each in self._stages]

    def all_gpus(self) -> list[Memory]:
        self._gpus += self._unseen
        return self._gpus

    def leaving(self, reserved: Mapping[str, int]) -> "Placer":
        """With so much less of each GPU."""
        gpus, other = self.all_gpus(), copy(self)
        other._gpus = [replace(gpu, capacity=gpu.capacity - reserved.get(gpu.device, 0)) for gpu in gpus]
        return other

    def place(self, context: int) -> Placement:
        """The best layout, which may still not fit."""
        pages, placement_options = pages_for(context), self._options
        if self._gpus and not (placement_options.needs_gpu or self.pins):
            if layout := self._on_one_gpu(pages, self._gpus[0]):
                return layout
            for gpu in self.all_gpus()[1:]:
                if layout := self._on_one_gpu(pages, gpu):
                    return layout
        self._check_named_gpus()
        reserves: _Reserves = Counter()
        guess = self._guess(pages, reserves)
        while True:
            layout = self._judged(pages, guess)
            for share in layout.overfull_gpus:
                device = share.memory.device
                reserves |= Counter({guess.case(device): share.footprint.total - guess.loads[device]})
            if not layout.overfull_gpus or guess == (guess := self._guess(pages, reserves)):
                return layout

    def largest_context(self, *, gpus_only: bool = False) -> int:
        """The most that fits, or with `gpus_only` that fits with no layer's attention on the CPU. Or 0."""
        reserves: _Reserves = Counter()
        capacities = {memory.device: memory.capacity for memory in (self._host, *self.all_gpus())}

        def too_many(pages: int) -> bool:
            guess = self._guess(pages, reserves)
            return (gpus_only and CPU in guess.homes) or any(
                load and load + reserves[guess.case(device)] > capacities[device]
                for device, load in guess.loads.items()
            )

        limit = pages_for(self._longest)
        for _ in range(3):
            if not (pages := bisect_left(range(1, limit + 1), True, key=too_many)):
                return 0
            layout = self._judged(pages, guess := self._guess(pages, reserves))
            if layout.fits:
                break
            for device, share in layout.shares.items():
                reserves[guess.case(device)] = max(0, share.footprint.total - guess.loads[device])
        stride = 1 + pages // 1024
        while pages > 0:
            layout = self.place(pages * PAGE)
            if layout.fits and not (gpus_only and CPU in layout.homes):
                return min(pages * PAGE, self._longest)
            pages, stride = pages - stride, 2 * stride
        return 0

    def _check_named_gpus(self) -> None:
        named = {rule.device: rule.origin for rule in self._options.rules if rule.device != CPU}
        for ordinal, share in enumerate(self._options.tensor_split or ()):
            named |= {f"cuda:{ordinal}": "--tensor-split"} if share else {}
        usable = [gpu.device for gpu in self.all_gpus()]
        if self._options.gpu_layers and not usable:
            raise ArgumentError("-ngl puts layers on a GPU, but there is none to use. Leave it out.")
        for device, origin in named.items():
            if device not in usable:
                raise ArgumentError(
                    f"{origin} needs {device}, but the devices in use are {', '.join([CPU, *usable])}. "
                    "Use those; `quantkit doctor` lists this machine's."
                )

    def _on_one_gpu(self, pages: int, gpu: Memory) -> Placement | None:
        if sum(self._needs(pages)) + sum(stage.experts for stage in self._stages) > gpu.capacity:
            return None
        layout = self._judged(pages, _Guess([gpu.device] * len(self._stages), (), {}))
        return None if layout.overfull_gpus else layout

    def layout(
        self,
        pages: int,
        rows: int,
        homes: Sequence[str],
        elsewhere: Mapping[str, str],
        streamed: Mapping[str, str] | None = None,
        cached: Mapping[str, int] | None = None,
    ) -> Placement:
        caches = self.caches.for_steps(rows) if streamed and self.is_whole else self.caches
        sizes = caches.capacity(pages, rows), caches.host_bytes(self._caches, pages)
        memories = [self._host, *self._gpus]
        return Placement.of(
            self.recording, self.weights, memories, *sizes, homes, elsewhere, streamed, cached
        )

    def _judged(self, pages: int, guess: _Guess) -> Placement:
        elsewhere = dict.fromkeys(guess.cpu_experts, CPU) | self.pins
        # Longer steps are quicker on GPUs, but not worth moving anything to the CPU for.
        on_gpus = CPU not in guess.homes and CPU not in elsewhere.values()
        is_long = pages * PAGE > CPU_ROWS or self.caches.sees_all
        if (
            on_gpus
            and is_long
            and not (roomy := self.layout(pages, GPU_ROWS, guess.homes, elsewhere)).overfull_gpus
        ):
            return roomy
        return self.layout(pages, CPU_ROWS, guess.homes, elsewhere)

    def _guess(self, pages: int, reserves: _Reserves) -> _Guess:
        """Attention and shared weights take the GPUs first. Experts fill the rest, from the last layer."""
        needs = self._needs(pages)
        free, less = {}, {}  # the second, if it also runs experts
        for gpu in self._gpus:
            left = gpu.capacity - self._pinned[gpu.device]
            free[gpu.device] = left - max(reserves[gpu.device, False], gpu.overhead)
            less[gpu.device] = min(free[gpu.device], left - reserves[gpu.device, True])
        homes = (
            self._split_as_told(needs, free) if self._options.tensor_split else self._split(needs, free, less)
        )
        loads = self._pinned.copy()
        loads[CPU] += self.caches.host_bytes(self._caches, pages)
        for home, need in zip(homes, needs, strict=True):
            loads[home] += need
        cpu_experts: list[str] = []
        with_experts = set()
        for home, stage in zip(homes[::-1], self._stages[::-1], strict=True):
            if home != CPU and loads[home] - self._pinned[home] + stage.experts > less[home]:
                cpu_experts += stage.expert_tensors
                loads[CPU] += stage.experts
            elif stage.experts:
                loads[home] += stage.experts
                with_experts.add(home)
        return _Guess(homes, cpu_experts, loads, with_experts - {CPU})

    def _required_count(self) -> int | None:
        """How many stages must be on GPUs."""
        if self._options.gpu_layers is not None:
            return min(self._options.gpu_layers, len(self._stages))
        return len(self._stages) if self._gpus and self.settings.insists_on_gpu else None

    def _split_as_told(self, needs: list[int], free: Mapping[str, int]) -> list[str]:
        ends = list(accumulate(self._options.tensor_split or ()))

        def homes(count: int) -> list[str]:
            ordinals = (bisect_right(ends, index * ends[-1] / count) for index in range(count))
            return [CPU] * (len(needs) - count) + [f"cuda:{ordinal}" for ordinal in ordinals]

        def fits(count: int) -> bool:
            placed = list(zip(homes(count), needs, strict=True))
            loads = {gpu: sum(need for home, need in placed if home == gpu) for gpu in free}
            return all(not load or load <= free[gpu] for gpu, load in loads.items())

        count = self._required_count()
        return homes(next(filter(fits, range(len(needs), -1, -1))) if count is None else count)

    def _split(self, needs: list[int], free: Mapping[str, int], less: Mapping[str, int]) -> list[str]:
        """Runs of stages that leave the GPUs equally full, or with room for equal parts of their experts."""
        count = self._required_count()
        first = 0 if count is None else len(needs) - count

        def packed(experts: float, scale: float) -> list[str]:
            homes, stop = [CPU] * len(needs), len(needs)
            for gpu in reversed(list(free)):
                left = scale * max((less if experts else free)[gpu], 0)
                while stop > first:
                    if (left := left - needs[stop - 1] - experts * self._stages[stop - 1].experts) < 0:
                        break
                    stop -= 1
                    homes[stop] = gpu
            return homes

        def least(attempt: Callable[[float], list[str]]) -> list[str]:
            """The first complete one, as the argument goes from 0 to 1; or the last."""
            steps = range(_PRECISION)
            step = bisect_left(steps, True, key=lambda step: CPU not in attempt(step / _PRECISION)[first:])
            return attempt(step / _PRECISION)

        if CPU not in packed(1, 1)[first:]:
            return least(lambda scale: packed(1, scale))
        homes = least(lambda omitted: packed(1 - omitted, 1))
        if count and CPU in homes[first:]:  # they must be there, so the first GPU is overfilled
            homes[first:] = [self._gpus[0].device if home == CPU else home for home in homes[first:]]
        return homes
