"""Prompts and decoding of the sparse mixtures as the context grows, beside llama-bench."""

import json
from pathlib import Path
from statistics import median
from typing import Any

import click

from bench.common import COUNT, MODEL_FOLDER, output_of, print_table, threads_option
from quantkit.evaluate.timing import decode_speeds, prompt_speeds
from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.tiny_mixtures import MIXTURES

_PROMPT, _DECODED = 256, 16


def _shape(width: int, heads: int, index_heads: int, top: int, used: int, inner: int) -> dict[str, Any]:
    """A token meets as many experts as in the real model, but there are few more."""
    return {
        "context_length": 1 << 20,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.indexer.head_count": index_heads,
        "attention.indexer.key_length": 128,
        "attention.indexer.top_k": top,
        "expert_count": used + 2,
        "expert_used_count": used,
        "expert_feed_forward_length": inner,
    }


def _heads(size: int) -> dict[str, int]:
    return {"attention.key_length": size, "attention.value_length": size}


# transformers' defaults, for one layer of each kind. It has none for Qwen's indexer.
_SHAPES: dict[str, dict[str, Any]] = {
    "deepseek4": {
        **_shape(4096, 64, 64, 512, 6, 2048),
        **_heads(512),
        "rope.dimension_count": 64,
        "attention.sliding_window": 128,
        "attention.q_lora_rank": 1024,
        "attention.output_group_count": 8,
        "attention.output_lora_rank": 1024,
        "hyper_connection.sinkhorn_iterations": 20,
    },
    "qwen4exp": {
        **_shape(2048, 16, 4, 2048, 10, 512),
        **_heads(256),
        "hyper_connection.low_rank": 320,
        "embedding_length_per_layer_input": 512,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": 32,
        "ssm.inner_size": 4096,
    },
    "glm5-next": {
        **_shape(4096, 64, 32, 2048, 8, 2048),
        **_heads(512),
        "attention.q_lora_rank": 1536,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "attention.indexer.kpool": 16,
        "attention.indexer.types": [True] * 3,
        "kda.head_dim": 128,
        "hyper_connection.sinkhorn_iterations": 20,
    },
}


def _theirs(programs: Path, model: Path, depth: int, repetitions: int, threads: int) -> list[float]:
    """Of prompts and of decoding, each with its better setting of flash attention."""
    sizes = ("-p", _PROMPT, "-n", _DECODED, "-d", depth, "-r", repetitions, "-t", threads)
    runs = json.loads(output_of(programs / "llama-bench", "-m", model, *sizes, "-fa", "0,1", "-o", "json"))
    return [max(median(run["samples_ts"]) for run in runs if run[key]) for key in ("n_prompt", "n_gen")]


@click.command(context_settings={"show_default": True})
@click.argument("names", type=click.Choice(list(_SHAPES)), nargs=-1)
@click.option(
    "--llama-cpp",
    "programs",
    required=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of a natively built llama-bench.",
)
@click.option("-d", "depths", type=click.IntRange(min=0), multiple=True, default=(0, 8192))
@click.option("-r", "repetitions", type=COUNT, default=3)
@click.option("--tiny", is_flag=True, help="Use the tests' models, to try the script.")
@threads_option
def main(
    names: tuple[str, ...],
    programs: Path,
    depths: tuple[int, ...],
    repetitions: int,
    tiny: bool,
    threads: int,
) -> None:
    """Time a few random layers of each architecture, in Q8_0."""
    MODEL_FOLDER.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in names or _SHAPES:
        if not (path := MODEL_FOLDER / f"synthetic-{name}{'-tiny' * tiny}-Q8_0.gguf").exists():
            model = MIXTURES[name].but({} if tiny else _SHAPES[name])
            model.write(path.with_suffix(".partial"), types="Q8_0").replace(path)
        for depth in depths:
            engine = Engine(open_gguf(path), Settings(context=depth + _PROMPT, threads=threads, device="cpu"))
            phases = {"prompt": (prompt_speeds, _PROMPT), "decode": (decode_speeds, _DECODED)}
            ours = [median(measure(engine, count, repetitions, depth)) for measure, count in phases.values()]
            theirs = _theirs(programs, path, depth, repetitions, threads)
            for phase, own, other in zip(phases, ours, theirs, strict=True):
                rows.append([name, f"{depth:,}", phase, f"{own:.1f}", f"{other:.1f}", f"{own / other:.2f}"])
    print_table(["Architecture", "Depth", "Phase", "Tokens/s", "llama.cpp", "Ratio"], rows)


if __name__ == "__main__":
    main()
