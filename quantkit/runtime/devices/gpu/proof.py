"""A GPU runs a model's nodes only once it has passed their trials, and with the kernels tuned for it."""

from collections.abc import Sequence

from quantkit.graph.offload import ChosenExperts
from quantkit.graph.recording import Segment
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.proof import proven
from quantkit.kernels.trials import Trial
from quantkit.runtime.devices.device import Capacity, Taps
from quantkit.runtime.devices.gpu.device import GpuDevice, check_sizes
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.offload_trials import offload_trials
from quantkit.runtime.devices.gpu.program import GpuProgram
from quantkit.runtime.devices.gpu.sampling_trial import SamplingTrial
from quantkit.runtime.devices.gpu.trials import trials_of
from quantkit.runtime.devices.gpu.tuning import Tuner


class ProvenGpuDevice(GpuDevice):
    def __init__(
        self, weights: Weights, capacity: Capacity, choice: Choice, may_take_triton: bool = False
    ) -> None:
        super().__init__(weights, capacity, choice.open_gpu())
        self._choice, self._tuner = choice, Tuner(choice, may_take_triton=may_take_triton)
        self._trials: dict[Trial, None] = {}
        """Those of its earlier programs too, which follow it when it steps down."""

    def load(self, segments: Sequence[Segment], taps: Taps) -> GpuProgram:
        self._trials |= dict.fromkeys(_trials(self.weights, segments, self.capacity))
        backend, layout = proven(self._choice, self._trials), GpuLayout(self.weights, segments, self.capacity)
        self.gpu, self.kernels = backend.gpu, self._tuner.kernels(backend, self.weights, layout)
        self.attention_winners |= self._tuner.attention_winners(backend, self.weights, layout)
        return super().load(segments, taps)


def prove_segments(
    choice: Choice, weights: Weights, segments: Sequence[Segment], capacity: Capacity
) -> GpuBackend:
    """For a caller that can still place them elsewhere. It reads only the headers."""
    return proven(choice, _trials(weights, segments, capacity))


def _trials(weights: Weights, segments: Sequence[Segment], capacity: Capacity) -> list[Trial]:
    layout = GpuLayout(weights, segments, capacity)
    check_sizes(layout)
    nodes = [node for node in layout.nodes if not isinstance(node, ChosenExperts)]  # tried with their experts
    trials: list[Trial] = [*trials_of(nodes, layout.head_norms, weights.form, capacity)]
    trials += [SamplingTrial() for segment in segments if segment.logits in segment.outputs]
    return [*trials, *offload_trials(layout.offloaded, layout.streamed, weights.form)]
