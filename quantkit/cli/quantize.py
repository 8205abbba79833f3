"""`quantkit quantize`."""

from typing import TYPE_CHECKING, Any

import click

from quantkit.checks import CHUNK_SIZE, EFFORTS, MAX_CONTEXT
from quantkit.cli.adapters import adapter_options
from quantkit.cli.options import CACHE_TYPE, FiniteFloat, device_options, shard_size_option, threads_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import Error

if TYPE_CHECKING:
    from quantkit.quantizer.report import Quantized

_PATH = click.Path(readable=False)
_TOKENS = click.IntRange(0, MAX_CONTEXT)
_RECIPES = """\b
Recipes:
  F32 F16 BF16 Q8_0 Q6_K Q5_1 Q5_K_M Q5_K_S Q5_0 Q4_1 Q4_K_M Q4_K_S Q4_0
  IQ4_NL IQ4_XS MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K F8_E4M3 COPY
Calibrated, unless --imatrix is given:
  IQ3_XS IQ3_XXS Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
For models that were trained with ternary or binary weights:
  Q2_0 TQ2_0 TQ1_0 Q1_0
"""


def _bits(context: click.Context, parameter: click.Parameter, value: str | None) -> list[float] | None:
    one = FiniteFloat(0, 64, min_open=True)
    return None if value is None else [one.convert(part, parameter, context) for part in value.split(",")]


@click.command("quantize", epilog=_RECIPES)
@click.argument("source", metavar="MODEL")
@click.option("-o", "--output", type=_PATH, help="The GGUF file to write; for several, also a folder.")
@click.option("--type", metavar="RECIPE[,...]", help="See below.  [default: Q4_K_M]")
@click.option(
    "--target-size",
    metavar="SIZE[,...]",
    help="Choose the types for a file of this size, such as 600M; auto for the largest that fits here.",
)
@click.option(
    "--target-bpw", metavar="BITS[,...]", callback=_bits, help="Choose them for so many bits per weight."
)
@click.option("--mix", type=_PATH, metavar="FILE", help="Take the types from a saved mix.")
@click.option("--save-mix", type=_PATH, metavar="FILE", help="Save each matrix's type, as JSON.")
@click.option("--pure", is_flag=True, help="Give every matrix the recipe's base type.")
@click.option(
    "--tensor-type",
    metavar="REGEX=TYPE",
    multiple=True,
    help="The type of the matrices that match. Repeatable; the first that matches wins.",
)
@click.option("--imatrix", type=_PATH, metavar="FILE", help="Importance weights, as GGUF or .dat.")
@click.option(
    "--calibration",
    type=_PATH,
    metavar="auto|FILE",
    multiple=True,
    help="Run the model on text that it writes itself, a text file or a chat log, and round so that its "
    "output changes least. Repeatable.  [default: auto, where importance is needed]",
)
@click.option(
    "--effort",
    type=click.Choice(EFFORTS, case_sensitive=False),
    help="Calibrate: low takes only importance, medium compensates errors, high also tunes scales.  "
    "[default: medium]",
)
@click.option("--no-compensation", is_flag=True, help="Calibrate at low effort.")
@click.option(
    "--chunks",
    type=click.IntRange(min=1),
    help="Calibrate on so many chunks.  [default: 32,768 tokens of auto, 65,536 of files]",
)
@click.option("--chunk-size", type=_TOKENS, help=f"Tokens in a chunk.  [default: {CHUNK_SIZE}]")
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=_TOKENS,
    help="With --target-size auto, the context to leave room for (4096). Otherwise --chunk-size.",
)
@click.option("-ctk", "--cache-type-k", type=CACHE_TYPE, help="For --target-size auto, as in plan.")
@click.option("-ctv", "--cache-type-v", type=CACHE_TYPE, help="Likewise.")
@click.option("-ngl", "--gpu-layers", metavar="N|all|auto", help="Likewise; all keeps the model on GPUs.")
@click.option("--ram", metavar="SIZE", help="Likewise: fit a machine with this much RAM.")
@click.option("--vram", metavar="SIZE[,SIZE]", help="Likewise: and with GPUs of these sizes.")
@adapter_options("Merge")
@device_options
@shard_size_option
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and size, and write nothing.")
@threads_option
def command(**options: Any) -> None:
    """Quantize a checkpoint or a GGUF model.

    Several recipes or targets, separated by commas, share the measuring. Each is written as NAME-RECIPE.gguf
    or NAME-SIZE.gguf.
    """
    from quantkit.quantizing.job import Job
    from quantkit.quantizing.request import Request

    try:
        request = Request(**options)
    except Error as error:
        raise click.UsageError(printable(str(error))) from error

    def show(model: "Quantized") -> None:
        click.echo("\n".join(map(printable, model.report)) + "\n" * (len(request.goals) > 1))

    Job(request, progress_bar).run(show)
