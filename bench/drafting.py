"""What speculative decoding by prompt lookup gains, on tasks that do and do not repeat their prompt."""

import inspect
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import click

import quantkit
from bench import common
from bench.common import COUNT, FILE, median_and_spread, print_table, threads_option
from bench.standard_models import granite, smollm
from quantkit.files import read_text
from quantkit.runtime.generate.drafting import MOST_DRAFTED
from quantkit.runtime.generate.model import Model


def _reply(model: Model, task: str, tokens: int, draft_max: int) -> tuple[str, float]:
    """The text, and its tokens per second after the first."""
    pieces = model.chat(
        [{"role": "user", "content": task}], max_tokens=tokens, temperature=0, draft_max=draft_max
    )
    first, start = next(pieces), time.perf_counter()
    rest = "".join(pieces)
    seconds = time.perf_counter() - start
    return first + rest, len(model.tokenizer.encode(rest, add_bos=False)) / seconds


@click.command(context_settings={"show_default": True})
@click.argument("models", nargs=-1, type=FILE)
@click.option("-f", "text", type=FILE, required=True, help="Prose; its start is used.")
@click.option("-n", "tokens", type=COUNT, default=200, help="The most tokens in a reply.")
@click.option("--rounds", type=COUNT, default=3)
@threads_option
def main(models: Sequence[Path], text: Path, tokens: int, rounds: int, threads: int) -> None:
    """Time greedy replies of MODELS, by default SmolLM2 and granite, without drafts and with them."""
    prose, code = read_text(text)[:1500], inspect.getsource(common.output_of)
    tasks = {
        "Edit code": f"Rename `words` to `arguments` in this function, and give the whole of it:\n\n{code}",
        "Summarize": f"Summarize this text:\n\n{prose}",
        "Write freely": "Write a story about a lighthouse keeper.",
    }
    rows = []
    for path in models or [smollm("Q8_0"), granite("Q4_K_M")]:
        model = quantkit.load(path, device="cpu", threads=threads)
        for name, task in tasks.items():
            runs = [_reply(model, task, tokens, most) for _ in range(rounds) for most in (0, MOST_DRAFTED)]
            replies, speeds = zip(*runs, strict=True)
            if len(set(replies)) > 1:
                raise click.ClickException(f"Drafts changed the reply of {path.stem} to: {task}")
            plain, drafted = speeds[::2], speeds[1::2]
            cells = [median_and_spread(each, 0) for each in (plain, drafted)]
            rows.append([path.stem, name, *cells, f"{median(drafted) / median(plain):.2f}"])
    print_table(["Model", "Task", "Plain, tokens/s", "With drafts", "Ratio"], rows)


if __name__ == "__main__":
    main()
