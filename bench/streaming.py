"""Weights in RAM on a GPU: what streaming sends, how the cache of experts does, and rates on paper."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from bench.common import COUNT, FILE, QUANTKIT, output_of, print_table
from quantkit import graph
from quantkit.format import open_gguf
from quantkit.graph.weights import Weights
from quantkit.runtime.cache.step import CPU_ROWS, PageTable
from quantkit.runtime.devices.gpu import slots
from quantkit.runtime.devices.gpu.expert_tally import ROUND_STEPS, Tally, best_swaps
from quantkit.runtime.devices.reference.experts import route
from quantkit.runtime.engine import Engine
from quantkit.runtime.offloading import OffloadingPlan
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for
from quantkit.runtime.placement.layout import Placement
from quantkit.runtime.placement.traffic import decode_seconds, streamed_bytes
from quantkit.runtime.plan import Plan
from quantkit.text.tokenizer import Tokenizer
from tests.gpu.cards import card
from tests.gpu.emulator import emulation_of
from tests.kernels.harness import nmse
from tests.large_models import write_deepseek_r1, write_qwen3_30b
from tests.tiny_models import CASES

_GIB, _MIB = 1 << 30, 1 << 20
_BUS = 15.75e9  # PCIe 3.0 x16
_RAM_PASSES = 3  # a streamed byte is read, written to pinned memory, and read again
_SKEW = 2.7  # as --hits finds for granite-3.1-1b-a400m, with a quarter of its experts cached
_TOY = {
    "embedding_length": 128,
    "expert_feed_forward_length": 128,
    "expert_count": 64,
    "expert_used_count": 2,
}
_TOY_WAVE_BYTES, _TOY_ROWS = 256 << 10, 48
_KERNEL_BYTES = 64 * _MIB  # the plan's allowance for code, which an emulated card does not count


@dataclass(frozen=True)
class _Machine:
    title: str
    vram: tuple[int, ...]
    vram_rate: float
    ram: int
    ram_rate: float


_PAPER = {
    write_qwen3_30b: _Machine("RTX 2070, 2 channels of DDR4-3200", (8 * _GIB,), 448e9, 32 * _GIB, 51.2e9),
    write_deepseek_r1: _Machine(
        "2 V100s, 8 channels of DDR4-3200", (16 * _GIB,) * 2, 900e9, 256 * _GIB, 204.8e9
    ),
}


def _loaded(path: Path, taps: Any = (), **options: Any) -> tuple[Plan, Placement]:
    engine = Engine(open_gguf(path), settings := Settings(context=64, **options))
    engine.taps.update(taps)
    return engine.plan_on(gpus_for(settings))


def _step_logits(plan: Plan) -> NDArray[np.float32]:
    return plan.run(PageTable(1).extend({0: list(range(_TOY_ROWS))}, range(_TOY_ROWS)))


def _emulated_row(title: str, path: Path, **options: Any) -> list[str]:
    """What a step needs is told by the taps of a model that is wholly on the card."""
    with card("cuda", 90, real=False) as gpu:
        emulation, (plan, layout) = emulation_of(gpu), _loaded(path, **options)
        assert isinstance(plan, OffloadingPlan)
        plan.streams = lambda rows: True  # an emulator would lose to the CPU
        offload, device, weights = plan.gpus[0].offload, emulation.devices[0], Weights(open_gguf(path))
        before = np.array([offload.conveyor.sent_bytes, device.order.overlapped_bytes])
        got = _step_logits(plan)
        sent, overlapped = [offload.conveyor.sent_bytes, device.order.overlapped_bytes] - before
        peak, planned = device.memory.peak, layout.shares["cuda:0"].footprint.total - _KERNEL_BYTES
        sizes: dict[str | tuple[str, int], int] = {}
        for name, count in (pair for node in layout.offloaded for pair in node.matrices.items()):
            down = next(node.weights[-1] for node in layout.offloaded if name in node.matrices)
            cached = offload.cache.layers[down].slot_of >= 0 if down in layout.cached else np.zeros(count)
            for index in np.flatnonzero(cached == 0).tolist():
                sizes[(name, index) if count > 1 else name] = weights.form(name).nbytes // count
        used: set[str | tuple[str, int]] = set()
        want = _step_logits(_loaded(path, {key: lambda _, key=key: used.add(key) for key in sizes})[0])
    counts = (f"{size:,}" for size in (sum(sizes.values()), sum(map(sizes.__getitem__, used)), sent))
    memory = f"{peak / _MIB:.2f} of {planned / _MIB:.2f}"
    return [title, f"{nmse(got, want):.0e}", *counts, f"{overlapped / sent:.0%}", memory]


def _emulated(folder: Path) -> None:
    slots.WAVE_BYTES = _TOY_WAVE_BYTES
    path = CASES["qwen3moe"].but(_TOY).write(folder / "toy.gguf", types="Q8_0")
    cases: dict[str, dict[str, Any]] = {
        "--cpu-moe": {"cpu_moe": True},
        "--cpu-moe --moe-cache-mib 2": {"cpu_moe": True, "moe_cache_mib": 2},
        "-ngl 2": {"gpu_layers": 2},
    }
    click.echo(f"\nA step of {_TOY_ROWS} rows of a tiny Q8_0 mixture on the emulator, in waves of 256 KiB:\n")
    headings = (
        "Options",
        "NMSE to resident",
        "Bytes only in RAM",
        "Chosen",
        "Sent",
        "Beside kernels",
        "VRAM, MiB",
    )
    print_table(headings, [_emulated_row(title, path, **options) for title, options in cases.items()])


def _paper_row(path: Path, machine: _Machine) -> list[str]:
    engine = Engine(open_gguf(path), Settings(context=8192, ram=machine.ram, vram=machine.vram))
    plain = (placer := engine.placer()).place(engine.context)
    layout, weights = engine.offloaded(placer, plain), placer.weights
    rates = defaultdict(lambda: machine.vram_rate, {CPU: machine.ram_rate})
    bus, rows = min(_BUS, machine.ram_rate / _RAM_PASSES), layout.capacity.rows
    sent = {count: sum(streamed_bytes(layout, weights, count).values()) for count in (CPU_ROWS, rows)}
    prompts = (f"{count * bus / size:,.0f}" for count, size in sent.items())
    cases = (plain, 1.0), (layout, 1.0), (layout, _SKEW)
    decoding = (f"{1 / decode_seconds(each, weights, rates, 0, (), skew):.1f}" for each, skew in cases)
    name = path.stem.partition("-0000")[0]
    return [name, machine.title, f"{rows:,}", f"{sent[rows] / _GIB:.1f}", *prompts, *decoding]


def _on_paper(folder: Path) -> None:
    click.echo(
        "ON PAPER, not measured: tokens/s from plan's bytes at a context of 8,192 and published bandwidths, "
        "over PCIe 3.0 x16.\nThey leave out all arithmetic, and so are ceilings.\n"
    )
    steps = "Step", "GiB sent", f"Prompt, {CPU_ROWS} rows", "Prompt, full step"
    decoding = "Decode, whole layers", "Cache, even choices", f"Cached chosen {_SKEW:g}x as often"
    rows = [_paper_row(write(folder), machine) for write, machine in _PAPER.items()]
    print_table(["Model", "Machine", *steps, *decoding], rows)


def _choices(model: Path, text: Path, count: int) -> Iterator[tuple[graph.Router, NDArray[np.int32]]]:
    """Each layer's, from the input of its router."""
    engine = Engine(file := open_gguf(model), Settings(device="cpu", context=count))
    nodes = [node for node in engine.recording.nodes if isinstance(node, graph.Experts)]
    if not nodes or not all(isinstance(node.logits, graph.Matmul) and not node.bias for node in nodes):
        raise click.ClickException("Give a mixture whose router is one plain matrix.")
    seen: dict[str, list[NDArray[np.float32]]] = {node.logits.weights[0]: [] for node in nodes}
    engine.taps.update({name: lambda x, own=own: own.append(x.copy()) for name, own in seen.items()})
    engine.next_logits(Tokenizer(file).encode(text.read_text("utf-8")[: 20 * count])[:count])
    for node, (name, inputs) in zip(nodes, seen.items(), strict=True):
        logits = np.concatenate(inputs) @ Weights(file).read(name).decoded().T
        yield node.router, route(node.router, logits, None)[0].astype(np.int32)


def _replayed(layers: list[tuple[graph.Router, NDArray[np.int32]]], share: float) -> list[str]:
    """As if the text were decoded from its start, with a new cache."""
    tallies = {Tally(router, round(share * router.experts), 1): chosen for router, chosen in layers}
    hits, swaps = [], -sum(tally.slot_count for tally in tallies)
    for first in range(0, count := len(layers[0][1]), ROUND_STEPS):
        for tally, new in best_swaps(tallies).items():
            tally.vacate(new.values())
            tally.slot_of[list(new)], swaps = list(new.values()), swaps + len(new)
        parts = {tally: chosen[first : first + ROUND_STEPS] for tally, chosen in tallies.items()}
        hits.append(np.mean([tally.slot_of[part] >= 0 for tally, part in parts.items()]))
        for tally, part in parts.items():
            tally.count(part)
    best = np.mean(
        [np.sort(np.bincount(c.ravel()))[-t.slot_count :].sum() / c.size for t, c in tallies.items()]
    )
    shares = share, np.mean(hits), np.mean(hits[len(hits) // 2 :]), best
    return [*(f"{each:.0%}" for each in shares), f"{swaps / count:.2f}"]


def _timed(model: Path, options: tuple[str, ...]) -> None:
    cases = {
        "Neither": ["--no-op-offload", "--moe-cache-mib", "0"],
        "Streaming": ["--moe-cache-mib", "0"],
        "Both": [],
    }
    rows = []
    for title, flags in cases.items():
        found = json.loads(output_of(*QUANTKIT, "bench", model, "-p", 4096, "--json", *options, *flags))
        speeds = (found[f"{part}_tokens_per_s"] for part in ("prompt", "decode"))
        rows.append([title, *(f"{speed:,.1f}" for speed in speeds)])
    print_table(["Offloading", "Prompt, tokens/s", "Decode, tokens/s"], rows)


@click.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--hits", nargs=2, type=FILE, metavar="MODEL TEXT", help="Only replay its choices through the cache."
)
@click.option("--tokens", type=COUNT, default=2048, show_default=True, help="Of that text.")
@click.option("--real", type=FILE, metavar="MODEL", help="Only time it on this machine's GPUs, with OPTIONS.")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(hits: tuple[Path, Path] | None, tokens: int, real: Path | None, options: tuple[str, ...]) -> None:
    """Print what a streamed step does on the emulator, and two large models' rates on paper."""
    if options and not real:
        raise click.UsageError(f"{options[0]} is for `quantkit bench`, and so needs --real.")
    if real:
        _timed(real, options)
    elif hits:
        layers = list(_choices(*hits, tokens))
        headings = "Cached", "Hits", "In the second half", "Best fixed choice", "Swaps a token"
        print_table(headings, [_replayed(layers, share) for share in (0.125, 0.25, 0.5)])
    else:
        with tempfile.TemporaryDirectory() as folder:
            _on_paper(Path(folder))
            _emulated(Path(folder))


if __name__ == "__main__":
    main()
