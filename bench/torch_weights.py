"""A GGUF file inside transformers: its memory, its speed, and how its logits agree with the runtime's."""

import time
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import psutil

from bench.common import COUNT, FILE, print_table, threads_option
from quantkit.files import read_text
from quantkit.runtime.devices.device import Floats


def _anonymous() -> int:
    used = psutil.Process().memory_info()
    return int(used.rss - getattr(used, "shared", 0))


def _divergence(some: Floats, others: Floats) -> float:
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in np.array([some, others], np.float64))
    return float((np.exp(p) * (p - q)).sum(axis=1).mean())


def measure(path: Path, text: str, count: int, threads: int) -> list[str]:
    import torch  # here, so that --help works without it

    import quantkit.torch

    torch.set_num_threads(threads)
    _earlier = quantkit.torch.load(path)  # it pays for the imports, and takes up what memory lay free
    before, size = _anonymous(), path.stat().st_size
    model = quantkit.torch.load(path)
    growth, held = _anonymous() - before, sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    runtime = quantkit.load(path, device="cpu", threads=threads)
    tokens = runtime.tokenizer.encode(text[: 16 * count])[:count]
    theirs, ours = model(torch.tensor([tokens])).logits[0].numpy(), runtime.logits(tokens)
    for new in (2, 32):  # the first compiles
        start = time.perf_counter()
        model.generate(torch.tensor([tokens[:1]]), min_new_tokens=new, max_new_tokens=new)
        speed = new / (time.perf_counter() - start)
    agreement = f"{np.mean(theirs.argmax(1) == ours.argmax(1)):.1%}", f"{_divergence(ours, theirs):.4f}"
    return [path.stem, f"{held / size:.2f}", f"{growth / size:.2f}", *agreement, f"{speed:.0f}"]


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, type=FILE)
@click.option("-f", "text_file", required=True, type=FILE, help="Text to compare the logits on.")
@click.option("-n", "count", type=COUNT, default=512, help="Tokens of it.")
@threads_option
def main(models: Sequence[Path], text_file: Path, count: int, threads: int) -> None:
    """Load MODELS through quantkit.torch. Sizes are ratios to the file's."""
    rows = [measure(path, read_text(text_file), count, threads) for path in models]
    print_table(["Model", "Tensors", "Process growth", "Same top token", "KL divergence", "Tokens/s"], rows)


if __name__ == "__main__":
    main()
