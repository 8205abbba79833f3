"""A step's route through the devices."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from quantkit import graph
from quantkit.errors import ArgumentError
from quantkit.graph import Node, Ops
from quantkit.graph.recording import Architecture, Recording, Segment
from quantkit.graph.weights import Weight
from quantkit.runtime.cache.step import Step
from quantkit.runtime.devices.device import Device, Floats, Taps
from quantkit.runtime.stores import Stores


@dataclass(frozen=True, eq=False)
class Run:
    """Starts one of a device's segments, and hands it `inputs` from the host."""

    device: Device
    index: int
    inputs: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Transfer:
    """Waits for that segment, and brings `nodes` to the host, for other devices or the caller."""

    device: Device
    index: int
    nodes: tuple[Node, ...]


class Plan(Stores):
    """Runs consecutive ranges of layers, each on its device, and the tensors named in `elsewhere` on theirs.

    The embedding goes with the first layer, and the head with the last range, which may be empty. Without
    `embed` it starts from hidden states, and without `head` it gives them in place of logits.

    Besides a device's `Taps`, a tap may name the gain of a norm of whole rows, and then sees its result.
    `final` is shown every row's state after the last layer. `OffloadingPlan` has the last two.
    """

    def __init__(
        self,
        architecture: Architecture,
        ops: Ops,
        placement: Sequence[tuple[Device, range]],
        elsewhere: Mapping[str, Device] | None = None,
        *,
        embed: bool = True,
        head: bool = True,
        taps: Taps | None = None,
        final: Callable[[Floats], None] | None = None,
        streamed: Mapping[str, Device] | None = None,
        cached: Mapping[str, int] | None = None,
    ) -> None:
        layers = range(placement[0][1].start, placement[-1][1].stop)
        homes = {layer: device for device, owned in placement for layer in owned}
        if list(layers) != [layer for _, owned in placement for layer in owned]:
            raise ArgumentError("The ranges of layers have a gap or an overlap. Give consecutive ones.")
        homes[architecture.layer_count] = placement[-1][0]
        gains = {key for key in taps or () if isinstance(key, str)}
        self._recording = Recording(
            architecture, ops, layers, embed=embed, head=head, shown=gains, narrow=not (taps or final)
        ).with_cached_experts(cached or {})
        self._weights = placement[0][0].weights
        self._file, self._taps = self._weights.file, dict(taps or {})
        self._shown: dict[Node, Callable[[Floats], None]] = {
            node: self._taps.pop(node.gain.weight)
            for node in self._recording.nodes
            if isinstance(node, graph.RmsNorm) and node.heads == 1 and node.gain.weight in self._taps
        }
        if final:
            self._shown |= {n.x: final for n in self._recording.nodes if isinstance(n, graph.LogitRows)}
        _check_taps(self._taps, self._recording.nodes)
        self._segments: defaultdict[Device, list[Segment]] = defaultdict(list)
        self.actions: list[Run | Transfer] = []
        for device, segment in self._recording.cut(homes, elsewhere or {}, self._shown, streamed):
            index = len(self._segments[device])
            self._segments[device].append(segment)
            self.actions.append(Run(device, index, segment.inputs))
            if segment.outputs:
                self.actions.append(Transfer(device, index, segment.outputs))
        last_readers = {node: run for run in self.actions if isinstance(run, Run) for node in run.inputs}
        self._spent: defaultdict[Run, list[Node]] = defaultdict(list)
        for node, run in last_readers.items():
            self._spent[run].append(node)
        self.rows = min(device.capacity.rows for device in self._segments or homes.values())
        """The most rows in a step."""
        slots = (
            device.capacity.state_slots
            for device, own in self._segments.items()
            if any(node.state for segment in own for node in segment.nodes)
        )
        self._state_slots = min(slots, default=None)
        pages = (
            device.capacity.page_count
            for device, own in self._segments.items()
            if any(node.cache for segment in own for node in segment.nodes)
        )
        self._page_count = min(pages, default=None)
        super().__init__(self._segments)
        self._load()

    def _load(self) -> None:
        with self._file.reading():
            self._programs = {device: device.load(own, self._taps) for device, own in self._segments.items()}
        self._revision = self._latest_revision()

    def _refresh(self) -> None:
        if self._revision != self._latest_revision():
            self._load()

    def _latest_revision(self) -> int:
        return sum([device.revision for device in self._programs])

    def segments_of(self, device: Device) -> Sequence[Segment]:
        return self._segments.get(device, ())

    def replace_weight(self, name: str, weight: Weight) -> None:
        """`Device.replace_weight`, wherever the tensor is."""
        for device in self._programs:
            device.replace_weight(name, weight)

    def run(self, step: Step, hidden: Floats | None = None) -> Floats:
        rows, first = len(step.tokens), self._recording.hidden
        expected = first and (rows, first.width)
        if (None if hidden is None else hidden.shape) != expected:
            raise ArgumentError(
                f"This plan takes {f'hidden states of shape {expected}' if expected else 'tokens alone'}."
            )
        if rows > self.rows:
            raise ArgumentError(f"A step has {rows} rows. Give 1 to {self.rows}.")
        if self._page_count is not None and len(step.pages) > self._page_count:
            raise ArgumentError(
                f"A step has {len(step.pages)} sequences, but the KV cache has {self._page_count} page(s), "
                "and each needs its own. Give fewer sequences, or load with a larger context."
            )
        if step.spans is not None:
            _check_spans(step.spans[:, 1], step)
        if self._state_slots is not None:
            _check_state_runs(step, self._state_slots)
        self._refresh()
        with self._file.reading():
            on_host: dict[Node, Floats] = {x: x.make(step, self._weights) for x in self._recording.inputs}
            if first is not None and hidden is not None:
                on_host[first] = hidden.astype("float32")
            for program in self._programs.values():
                program.begin(step)
            return self._act(on_host)

    def _act(self, on_host: dict[Node, Floats]) -> Floats:
        programs, spent = self._programs, self._spent
        for action in self.actions:
            if isinstance(action, Run):
                programs[action.device].run(action.index, [on_host[node] for node in action.inputs])
                for node in spent[action]:
                    del on_host[node]
            else:
                on_host.update(zip(action.nodes, programs[action.device].fetch(action.index), strict=True))
                for node in filter(self._shown.__contains__, action.nodes):
                    self._shown[node](on_host[node])
        return on_host[self._recording.output]


def _check_spans(stops: NDArray[np.int64], step: Step) -> None:
    """A row would see cells that nothing has written yet."""
    ends = np.zeros(len(step.pages), np.int64)
    np.maximum.at(ends, step.sequences, step.positions + 1)
    for row in np.flatnonzero((stops > ends[step.sequences]) | (stops <= step.positions))[:1]:
        raise ArgumentError(
            f"The span of the row at position {step.positions[row]} stops at {stops[row]}, and the step "
            f"at {ends[step.sequences[row]]}. Give spans that hold their rows and end within the step."
        )


def _check_state_runs(step: Step, slots: int) -> None:
    """Kernels trust them, and would write outside the states."""
    runs = step.state_runs.tolist()
    if sum(run[1] for run in runs) != len(step.tokens):
        raise ArgumentError("This model has recurrent state. Give a step whose state_runs cover its rows.")
    if (last := max(slot for run in runs for slot in run[2:])) >= slots:
        raise ArgumentError(
            f"A step uses state slot {last}, but the devices have {slots}. Give them one for each sequence."
        )


def _check_taps(taps: Taps, nodes: list[Node]) -> None:
    if not taps:
        return
    known: set[str | tuple[str, int]] = set()
    for node in nodes:
        known.update(node.matrices)
        if isinstance(node, graph.Experts):
            known.update((name, expert) for name in node.weights for expert in range(node.router.experts))
    if strays := taps.keys() - known:
        raise ArgumentError(f"No matmul in these layers uses {min(strays, key=str)}. Tap one that does.")
