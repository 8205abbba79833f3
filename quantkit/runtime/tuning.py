"""The whole search, for every matmul and attention of a model that a GPU could be given."""

from collections.abc import Callable
from contextlib import closing

from quantkit.errors import ArgumentError, DeviceError, StorageError
from quantkit.format import GGUFFile
from quantkit.graph.weights import Weights
from quantkit.kernels.backends import Choice, named_choice
from quantkit.kernels.gpu.gpu import open_driver
from quantkit.kernels.tuning.cases import AttentionCase, Case
from quantkit.kernels.tuning.results import Result, Results
from quantkit.kernels.tuning.search import Search
from quantkit.runtime.cache.step import GPU_ROWS
from quantkit.runtime.devices.device import Capacity
from quantkit.runtime.devices.gpu.layout import GpuLayout
from quantkit.runtime.devices.gpu.memory import scratch_bytes
from quantkit.runtime.devices.gpu.proof import prove_segments
from quantkit.runtime.devices.gpu.tuning import attention_cases, cases_of
from quantkit.runtime.instance import Instance
from quantkit.runtime.options.settings import Settings


def gpus_to_tune(device: str, backend: str) -> list[Choice]:
    """Every GPU, unless one is named."""
    choice = named_choice(device, backend) or Choice("cuda", 0)
    if choice.ordinal is None:
        raise ArgumentError("Only GPU kernels are tuned. Leave the device and backend out, or name a GPU's.")
    try:
        choice.open_gpu()
    except DeviceError as error:
        raise DeviceError(f"Tuning is for GPUs, and the CPU needs none. {error}") from error
    return (
        [choice] if ":" in device else [Choice(choice.backend, n) for n in range(open_driver().device_count)]
    )


def tune(file: GGUFFile, choice: Choice, advance: Callable[[int, int], None], *, again: bool) -> list[Result]:
    """Each result is kept as soon as it is found."""
    model, weights, capacity = Instance(file, Settings()), Weights(file), Capacity(1, GPU_ROWS)
    ((_, segment),) = model.recording.cut(dict.fromkeys(range(model.architecture.layer_count + 1), 0), {})
    backend, layout = (
        prove_segments(choice, weights, [segment], capacity),
        GpuLayout(weights, [segment], capacity),
    )
    cases: list[Case | AttentionCase] = [*cases_of(weights, layout), *attention_cases(weights, layout)]
    results, found = Results(backend.gpu, choice.backend), []
    with closing(Search(choice, backend, scratch_bytes(layout))) as search:
        for done, case in enumerate(cases):
            advance(done, len(cases))
            if again or not (result := results.get(case)) or not result.is_complete:
                result = search.run(case)
                try:
                    if result.tried:
                        results.put(case, result)
                except OSError as error:
                    raise StorageError(
                        f"Cannot write to {results.folder}. Set QUANTKIT_CACHE to a writable folder."
                    ) from error
            found.append(result)
    return found
