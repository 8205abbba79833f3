"""Foretells the time and memory of calibrating: the work follows from the shapes, and `Rates` prices it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantkit import graph
from quantkit.format.report import readable_size
from quantkit.graph.weights import Weights
from quantkit.quantizer.algebra import started_workers
from quantkit.quantizer.calibrated.compensation import MOST_KEPT
from quantkit.quantizer.calibrated.layers import Q8_0, Trial
from quantkit.quantizer.calibrated.measurement import Measurement
from quantkit.quantizer.calibrated.rates import Rates, Untimed
from quantkit.quantizer.calibrated.scores import traced_chunks
from quantkit.quantizer.calibrated.survey import GRADIENT_SEQUENCES, GRADIENT_TOKENS, MOMENT_TOKENS
from quantkit.quantizer.gradients import lacking_rules, states_bytes
from quantkit.quantizer.selection import Choice
from quantkit.quantizer.texts.writer import WORTH_A_COPY, at_once
from quantkit.quantizer.tuning.student import TAPE_BYTES
from quantkit.reference.types import GGMLType
from quantkit.runtime.cache.step import CPU_ROWS

_Q8_BYTES = Q8_0.block_bytes / Q8_0.block_size
_FEW_WEIGHTS, _FEW_TOKENS = 1 << 24, 1 << 12
"""Below both, timing would take a good part of the time."""
_BASE_BYTES = 250 << 20
"""Python, the compiler, the tokenizer and buffers."""
_BESIDE_PRODUCTS = 1.5
"""Attention, norms and copies make a layer take so many times as long as its products."""
_GRADIENT_PASSES = 4
_TUNING_PASSES = 2


@dataclass(frozen=True)
class _Input:
    """What some matrices multiply. They are stacks of `members`, of which a token meets `used`."""

    stage: int
    columns: int
    rows: int
    """Of one member of each of the matrices together."""
    members: int = 1
    used: int = 1
    is_written_back: bool = False
    """Whether the product is added to the hidden state."""

    @property
    def values(self) -> int:
        return self.members * self.rows * self.columns


def _inputs(trial: Trial) -> Iterator[_Input]:
    recording, weights = trial.engine.recording, Weights(trial.file)
    readers: dict[graph.Node, list[graph.Matmul]] = {}
    for node, stage in recording.stages.items():
        match node:
            case graph.Matmul():
                readers.setdefault(node.x, []).append(node)
            case graph.Experts(router=router):
                stack, rows = (router.experts, router.used), sum(node.projections.values())
                yield _Input(stage, node.x.width, rows, *stack)
                yield _Input(stage, node.inner_width, node.width, *stack, is_written_back=True)
            case graph.HeadMatmul(heads=heads):
                yield _Input(stage, node.columns, weights.form(node.weight).shape[0] // heads, heads, heads)
    for x, nodes in readers.items():
        rows, is_written_back = sum(node.width for node in nodes), nodes[0].addend is not None
        yield _Input(recording.stages[nodes[0]], x.width, rows, is_written_back=is_written_back)


def _surveyed(trial: Trial) -> int:
    return trial.chunks[:GRADIENT_SEQUENCES, :GRADIENT_TOKENS].size


def _cache_bytes(trial: Trial, writes: bool, chooses: bool) -> int:
    """Of the Q8_0 copy that writes the text, and of the backward pass's temporary file."""
    tensors = trial.file.tensors.values()
    copy = int(_Q8_BYTES * sum(tensor.size for tensor in tensors))
    is_copied = writes and copy < WORTH_A_COPY * sum(tensor.nbytes for tensor in tensors)
    return copy * is_copied + states_bytes(trial, _surveyed(trial)) * (chooses and not lacking_rules(trial))


class _Forecast:
    """Each step's method gives its seconds and its bytes of memory."""

    def __init__(self, trial: Trial, rates: Rates | Untimed) -> None:
        self._trial, self._rates, self._all = trial, rates, list(_inputs(trial))
        self._blocks = [one for one in self._all if one.stage < trial.layer_count]
        self._head = [one for one in self._all if one.stage >= trial.layer_count]
        self._tokens, self._width = trial.chunks.size, trial.engine.architecture.width
        self._vocabulary, self._values = (
            trial.engine.architecture.vocabulary,
            sum(o.values for o in self._all),
        )
        by_stage: Counter[int] = Counter()
        for one in self._all:
            by_stage[one.stage] += one.values
        self._layer_bytes = 2 * _Q8_BYTES * max(by_stage.values())  # as encoded, and as the kernels have it
        self._loading = 3 * self._values * rates.encoding(Q8_0)

    def _pass(self, inputs: Sequence[_Input], tokens: float, rows: int = CPU_ROWS) -> float:
        """In steps of `rows`, each of which reads the experts that any of its tokens meets."""
        products = sum(one.values * one.used / one.members for one in inputs)
        read = sum(one.values * (1 - (1 - one.used / one.members) ** rows) for one in inputs) * _Q8_BYTES
        return tokens * (
            _BESIDE_PRODUCTS * products * self._rates.product + read * self._rates.reading / rows
        )

    def _moments(self, tokens: int) -> float:
        return self._rates.algebra * tokens * sum(one.used * one.columns**2 for one in self._all)

    def _inverse(self, one: _Input) -> float:
        return one.columns**3 * self._rates.algebra + 20 * one.columns**2 * self._rates.exponential

    def writing(self, chunks: int) -> tuple[float, float]:
        size = self._trial.chunks.shape[1]
        tokens, (rows, cache) = chunks * size, at_once(self._trial.engine, chunks, size)
        sampling = 4 * tokens * self._vocabulary * self._rates.exponential
        attention = tokens * cache / 2 * self._rates.reading
        return self._loading + self._pass(self._all, tokens, rows) + attention + sampling, rows * cache

    def choosing(self) -> tuple[float, float]:
        tokens = min(self._tokens, MOMENT_TOKENS)
        traced = _surveyed(self._trial)
        seconds = 3 * self._loading + self._pass(self._blocks, tokens)
        seconds += _GRADIENT_PASSES * self._pass(self._all, traced)
        seconds += 3 * traced * self._vocabulary * self._rates.exponential
        seconds += self._moments(tokens) + 3 * sum(self._inverse(o) * min(o.members, 2) for o in self._all)
        moments = 4 * max(one.columns for one in self._all) ** 2
        return seconds, 2 * self._layer_bytes + 5 * moments + 8 * GRADIENT_TOKENS * self._vocabulary

    def measuring(self) -> tuple[float, float]:
        return self._loading + self._pass(self._blocks, self._tokens), 2 * self._values

    def encoding(self, choices: Sequence[Choice], *, with_feedback: bool) -> float:
        """The rarer types are priced as the others are on average, since each takes time to compile."""
        values: Counter[GGMLType] = Counter()
        for choice in choices:
            values[choice.ggml_type] += choice.tensor.size * choice.uses_importance
        timed = [(kind, count) for kind, count in values.most_common(3) if count]
        seconds = sum(
            count * self._rates.encoding(kind, with_feedback=with_feedback) for kind, count in timed
        )
        return seconds * values.total() / (sum(count for _, count in timed) or 1)

    def compensating(self, choices: Sequence[Choice]) -> tuple[float, float]:
        tokens, rates = self._tokens, self._rates
        seconds = 2 * self._loading + 3 * self._pass(self._blocks, tokens) + self._moments(tokens)
        seconds += 2 * self._loading + 5 * self._pass(self._all, traced_chunks(self._trial).size)
        for one in self._all:
            feedback = one.values * one.columns
            correction = 4 * feedback + 2 * tokens * one.used * one.rows * one.columns
            seconds += one.members * self._inverse(one)
            seconds += (feedback + correction * one.is_written_back) * rates.algebra
        moments = max(min(one.members, self._trial.threads) * one.columns**2 for one in self._all)
        kept = [one for one in self._all if one.members > 1 or tokens * one.columns <= MOST_KEPT]
        samples = max((one.used * one.columns for one in kept if one.is_written_back), default=0)
        memory = self._layer_bytes + 4 * (4 * moments + tokens * (4 * self._width + samples))
        return seconds + self.encoding(choices, with_feedback=True), memory

    def tuning(self) -> tuple[float, float]:
        steps, size = self._trial.chunks.shape
        seconds = (1 + _TUNING_PASSES) * self._pass(self._all, self._tokens) + 3 * self._loading
        seconds += (8 * self._tokens * self._vocabulary + steps * self._values / 8) * self._rates.exponential
        tapes = 8 * size * sum(one.used * (one.rows + one.columns) for one in self._blocks)
        return seconds, 2 * self._layer_bytes + min(tapes, TAPE_BYTES) + 8 * size * self._vocabulary


def forecast(
    measurement: Measurement, trial: Trial, models: Sequence[Sequence[Choice]], chooses: bool, disk: int
) -> str:
    """For `trial`'s outline, as if nothing were cached."""
    weights = sum(tensor.size for tensor in trial.file.tensors.values())
    is_timed = weights >= _FEW_WEIGHTS or trial.chunks.size >= _FEW_TOKENS
    steps: dict[str, list[tuple[float, float]]] = {}
    with started_workers(trial.threads) as workers:
        costs = _Forecast(trial, Rates(trial, workers) if is_timed else Untimed())
        if unwritten := int((~trial.chunks.any(axis=1)).sum()) * (not trial.engine.pooling):
            steps["writing text"] = [costs.writing(unwritten)]
        if chooses:
            steps["choosing types"] = [costs.choosing()]
        if measurement.compensates:
            steps["compensating"] = [costs.compensating(choices) for choices in models]
        else:
            steps["measuring"] = [costs.measuring()]
            steps["encoding"] = [(costs.encoding(choices, with_feedback=False), 0) for choices in models]
        if measurement.tunes:
            steps["tuning"] = [costs.tuning()] * len(models)
    times = {name: sum(seconds for seconds, _ in own) for name, own in steps.items()}
    memory = _BASE_BYTES + max(size for own in steps.values() for _, size in own)
    parts = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in times.items())
    time = f"{_duration(sum(times.values()))} ({parts})" if is_timed else "under a minute"
    cache = _cache_bytes(trial, "writing text" in steps, chooses)
    room = f"{readable_size(disk)} of disk" + f", and {readable_size(cache)} more in the cache" * bool(cache)
    return f"Estimate: {time}, {readable_size(int(memory))} of memory and {room}."


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    count, unit = (seconds / 60, "min") if seconds < 6000 else (seconds / 3600, "h")
    return f"{count:,.{int(count < 10)}f} {unit}"
