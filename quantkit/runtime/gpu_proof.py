"""A GPU runs a model's nodes only once it has passed their trials."""

from collections.abc import Sequence

from quantkit.kernels.backends import Choice
from quantkit.kernels.proof import proven
from quantkit.runtime.device import Room, Segment, Taps
from quantkit.runtime.gpu_device import GpuDevice, check_sizes
from quantkit.runtime.gpu_layout import Layout
from quantkit.runtime.gpu_program import GpuProgram
from quantkit.runtime.gpu_trials import NodeTrial, trials_of
from quantkit.runtime.weights import Weights


class ProvenGpuDevice(GpuDevice):
    def __init__(self, weights: Weights, room: Room, choice: Choice) -> None:
        super().__init__(weights, room, choice.open_gpu())
        self._choice = choice
        self._trials: dict[NodeTrial, None] = {}
        """Those of its earlier programs too, which follow it when it steps down."""

    def load(self, segments: Sequence[Segment], taps: Taps) -> GpuProgram:
        self._trials |= dict.fromkeys(_trials(self.weights, segments, self.room))
        self.gpu = proven(self._choice, self._trials).gpu
        return super().load(segments, taps)


def prove_segments(choice: Choice, weights: Weights, segments: Sequence[Segment], room: Room) -> None:
    """For a caller that can still place them elsewhere. It reads only the headers."""
    proven(choice, _trials(weights, segments, room))


def _trials(weights: Weights, segments: Sequence[Segment], room: Room) -> list[NodeTrial]:
    layout = Layout(weights, segments, room)
    check_sizes(layout)
    return trials_of(layout.nodes, layout.head_norms, weights.form, room)
