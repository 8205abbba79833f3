"""`quantkit convert`."""

from pathlib import Path

import click

from quantkit.cli.adapters import adapter_options
from quantkit.cli.progress import progress_bar


@click.command()
@click.argument("model")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The GGUF file to write."
)
@click.option(
    "--type",
    "type_name",
    metavar="RECIPE",
    help="F16 (the default), BF16, F32, Q8_0, Q4_K_M, Q4_0, or any other recipe of `quantkit quantize` that "
    "needs no importance.",
)
@click.option(
    "--keep-mtp",
    is_flag=True,
    help="Keep the draft head of DeepSeek, Qwen3-Next or Nemotron. Older llama.cpp refuses such a file.",
)
@adapter_options("Merge")
def command(
    model: str, output: Path, type_name: str | None, keep_mtp: bool, lora: tuple[tuple[str, float], ...]
) -> None:
    """Convert a safetensors checkpoint to GGUF.

    MODEL is a checkpoint folder, or owner/repo on the Hugging Face hub.
    """
    from quantkit.runtime.options.adapters import parse_adapters
    from quantkit.sources.prepare import convert_model

    with progress_bar("Converting") as advance:
        convert_model(model, output.expanduser(), type_name, advance, parse_adapters(lora), keep_mtp)
