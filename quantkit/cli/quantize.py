"""`quantkit quantize`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from quantkit.checks import CHUNK_SIZE, MAX_CONTEXT
from quantkit.cli.adapters import adapter_options
from quantkit.cli.options import FiniteFloat, device_options, parse_size, shard_size_option, threads_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError, Error

if TYPE_CHECKING:
    from quantkit.quantizer.quantization import Result
    from quantkit.quantizer.selection import Selection

_PATH = click.Path(path_type=Path)
_RECIPES = """\b
Recipes:
  F32 F16 BF16 Q8_0 Q6_K Q5_1 Q5_K_M Q5_K_S Q5_0 Q4_1 Q4_K_M Q4_K_S Q4_0
  IQ4_NL IQ4_XS MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K F8_E4M3 COPY
With --calibration or --imatrix:
  IQ3_XS IQ3_XXS Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
For models that were trained with ternary or binary weights:
  Q2_0 TQ2_0 TQ1_0 Q1_0
"""


def _size(context: click.Context, parameter: click.Parameter, value: str | None) -> int | None:
    return None if value is None else parse_size(value)


@click.command("quantize", epilog=_RECIPES)
@click.argument("model")
@click.option("-o", "--output", type=_PATH, help="The GGUF file to write.")
@click.option("--type", "recipe", metavar="RECIPE", default="Q4_K_M", show_default=True, help="See below.")
@click.option(
    "--target-size",
    metavar="SIZE",
    callback=_size,
    help="Choose the types for a file of this size, such as 600M.",
)
@click.option(
    "--target-bpw",
    metavar="BITS",
    type=FiniteFloat(0, 64, min_open=True),
    help="Choose them for so many bits per weight.",
)
@click.option("--mix", type=_PATH, metavar="FILE", help="Take the types from a saved mix.")
@click.option("--save-mix", type=_PATH, metavar="FILE", help="Save each matrix's type, as JSON.")
@click.option("--pure", is_flag=True, help="Give every matrix the recipe's base type.")
@click.option(
    "--tensor-type",
    "overrides",
    metavar="REGEX=TYPE",
    multiple=True,
    help="The type of the matrices that match. Repeatable; the first that matches wins.",
)
@click.option("--imatrix", type=_PATH, metavar="FILE", help="Importance weights, as GGUF or .dat.")
@click.option(
    "--calibration",
    type=_PATH,
    metavar="TEXT_FILE",
    help="Run the model on this text, and round so that its output changes least.",
)
@click.option("--no-compensation", is_flag=True, help="Take only importance weights from that text.")
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(0, MAX_CONTEXT),
    default=CHUNK_SIZE,
    show_default=True,
    help="Tokens in a chunk of that text.",
)
@click.option(
    "--chunks",
    type=click.IntRange(min=1),
    help="Use only its first so many.  [default: 65,536 tokens; with --no-compensation, all]",
)
@adapter_options("Merge")
@device_options
@shard_size_option
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and size, and write nothing.")
@threads_option
def command(
    model: str,
    output: Path | None,
    recipe: str,
    target_size: int | None,
    target_bpw: float | None,
    mix: Path | None,
    save_mix: Path | None,
    pure: bool,
    overrides: tuple[str, ...],
    imatrix: Path | None,
    calibration: Path | None,
    lora: tuple[tuple[str, float], ...],
    shard_size: int | None,
    dry_run: bool,
    threads: int | None,
    **measuring: Any,
) -> None:
    """Quantize a checkpoint or a GGUF model."""
    from quantkit.convert.target import output_at
    from quantkit.notices import each_notice_once
    from quantkit.quantizer.importance_files import read_importance
    from quantkit.quantizer.mix import MIXED, read_mix
    from quantkit.quantizer.quantization import Quantization
    from quantkit.quantizing import Job
    from quantkit.runtime.options.adapters import parse_adapters
    from quantkit.sources.origin import Origin

    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    if imatrix and calibration:
        raise click.UsageError("--imatrix and --calibration both give the importance. Drop one.")
    if not calibration and (flags := _given("target_size", "target_bpw", *measuring)):
        raise click.UsageError(f"{flags[0]} applies only to --calibration. Add that, or drop it.")
    choosers = _given("target_size", "target_bpw", "mix")
    if choosers and len(flags := choosers + _given("recipe", "pure")) > 1:
        raise click.UsageError(f"{flags[0]} and {flags[1]} both choose the types. Drop one.")
    selection = _selection(recipe, pure, overrides)
    imatrix, calibration, mix, save_mix = (
        p and p.expanduser() for p in (imatrix, calibration, mix, save_mix)
    )
    if choosers:
        selection = replace(selection, recipe=MIXED, mix=read_mix(mix) if mix else None)
    quantization = Quantization(
        selection,
        output_at(output or Path("model.gguf"), shard_size),
        read_importance(imatrix) if imatrix else None,
        calibration,
        other_inputs=tuple(filter(None, (imatrix, calibration, mix))),
    )
    measurement = None
    if calibration:
        from quantkit.quantizer.calibrated.measurement import Measurement

        measurement = Measurement(
            calibration, target_size, target_bpw, progress_bar=progress_bar, threads=threads, **measuring
        )
    origin = Origin(model)
    origin.merge(parse_adapters(lora))
    if origin.is_checkpoint and selection.recipe.name == "COPY":
        raise ArgumentError(f"COPY keeps a GGUF file's types, and {model} is a checkpoint. Use BF16 or F16.")
    job = Job(quantization, origin, measurement, save_mix, progress_bar)
    with each_notice_once():
        result = job.rehearse() if dry_run else job.quantize(threads)
    _show(result, dry_run, is_mix=bool(choosers))


def _given(*names: str) -> list[str]:
    """The flags, among those of these parameters, that are on the command line."""
    context = click.get_current_context()
    return [
        option.opts[-1]
        for option in context.command.params
        if option.name in names and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
    ]


def _selection(recipe_name: str, pure: bool, overrides: tuple[str, ...]) -> "Selection":
    from quantkit.quantizer.recipes import recipe_named
    from quantkit.quantizer.selection import Override, Selection

    try:
        recipe = recipe_named(recipe_name)
        selection = Selection(recipe, pure, [Override.parse(text) for text in overrides])
    except Error as error:
        raise click.UsageError(printable(str(error))) from error
    if pure and recipe.base is None:
        raise click.UsageError("COPY has no base type for --pure. Drop one.")
    return selection


def _show(result: "Result", dry_run: bool, is_mix: bool) -> None:
    from quantkit.format.output import described
    from quantkit.quantizer.report import mix_lines, tensor_lines, type_lines

    details = [*(tensor_lines if dry_run else mix_lines)(result), ""] if dry_run or is_mix else []
    verb = "Would write" if dry_run else "Wrote"
    for line in [*details, *type_lines(result), "", f"{verb} {described(result.files)}"]:
        click.echo(printable(line))
