"""`quantkit quantize`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from quantkit.cli.options import device_options, shard_size_option, threads_option
from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError, Error
from quantkit.runtime.checks import CHUNK_SIZE, MAX_CONTEXT

if TYPE_CHECKING:
    from quantkit.convert.origin import Origin
    from quantkit.format import GGUFFile
    from quantkit.quantizer.calibration import Calibration
    from quantkit.quantizer.importance import Importance
    from quantkit.quantizer.quantization import Quantization, Result
    from quantkit.quantizer.selection import Selection

_PATH = click.Path(path_type=Path)
_RECIPES = """\b
Recipes:
  F32 F16 BF16 Q8_0 Q6_K Q5_1 Q5_K_M Q5_K_S Q5_0 Q4_1 Q4_K_M Q4_K_S Q4_0
  IQ4_NL IQ4_XS MXFP4_MOE Q3_K_L Q3_K_M Q3_K_S IQ3_M IQ3_S Q2_K COPY
With --calibration or --imatrix:
  IQ3_XS IQ3_XXS Q2_K_S IQ2_M IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S
For models that were trained with ternary or binary weights:
  Q2_0 TQ2_0 TQ1_0 Q1_0
"""


@click.command("quantize", epilog=_RECIPES)
@click.argument("model")
@click.option("-o", "--output", type=_PATH, help="The GGUF file to write.")
@click.option("--type", "recipe", metavar="RECIPE", default="Q4_K_M", show_default=True, help="See below.")
@click.option("--pure", is_flag=True, help="Give every matrix the recipe's base type.")
@click.option(
    "--tensor-type",
    "overrides",
    metavar="REGEX=TYPE",
    multiple=True,
    help="The type of the matrices that match. Repeatable; the first that matches wins.",
)
@click.option("--imatrix", type=_PATH, metavar="FILE", help="Importance weights, as GGUF or .dat.")
@click.option("--calibration", type=_PATH, metavar="TEXT_FILE", help="Measure importance on this text first.")
@click.option(
    "-c",
    "--ctx-size",
    "context",
    type=click.IntRange(0, MAX_CONTEXT),
    default=CHUNK_SIZE,
    show_default=True,
    help="Tokens in a chunk of that text.",
)
@click.option("--chunks", type=click.IntRange(min=1), help="Use only its first so many.  [default: all]")
@device_options
@shard_size_option
@click.option("--dry-run", is_flag=True, help="Show each tensor's type and size, and write nothing.")
@threads_option
def command(
    model: str,
    output: Path | None,
    recipe: str,
    pure: bool,
    overrides: tuple[str, ...],
    imatrix: Path | None,
    calibration: Path | None,
    shard_size: int | None,
    dry_run: bool,
    threads: int | None,
    **measuring: Any,
) -> None:
    """Quantize a checkpoint or a GGUF model."""
    from quantkit.convert.origin import Origin
    from quantkit.convert.target import output_at
    from quantkit.quantizer.importance_files import read_importance
    from quantkit.quantizer.quantization import Quantization
    from quantkit.runtime.notices import each_notice_once

    if output is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--output'.")
    if imatrix and calibration:
        raise click.UsageError("--imatrix and --calibration both give the importance. Drop one.")
    if not calibration:
        _refuse_given(list(measuring))
    selection = _selection(recipe, pure, overrides)
    imatrix, calibration = (path and path.expanduser() for path in (imatrix, calibration))
    quantization = Quantization(
        selection,
        output_at(output or Path("model.gguf"), shard_size),
        read_importance(imatrix) if imatrix else None,
        will_calibrate=calibration is not None,
        other_inputs=tuple(filter(None, (imatrix, calibration))),
    )
    measurement = _Measurement(calibration, threads=threads, **measuring) if calibration else None
    origin = Origin(model)
    if origin.is_checkpoint and selection.recipe.base is None:
        raise ArgumentError(f"COPY keeps a GGUF file's types, and {model} is a checkpoint. Use BF16 or F16.")
    with each_notice_once():
        if dry_run:
            _rehearse(quantization, origin, measurement)
        else:
            _quantize(quantization, origin, measurement, threads)


def _refuse_given(names: list[str]) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[-1]} applies only to --calibration. Add that, or drop it.")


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


class _Measurement:
    """The first step of --calibration. A checkpoint runs as its cached Q8_0 conversion."""

    def __init__(self, text: Path, chunks: int | None, **options: Any) -> None:
        from quantkit.runtime.settings import Settings
        from quantkit.text.chunks import Corpus

        self._corpus, self._chunks, self._settings = Corpus(text), chunks, Settings(**options)

    def prepare(self, file: "GGUFFile") -> "Calibration":
        """Headers are enough to refuse a model that cannot run, or a text that is too short."""
        from quantkit.quantizer.calibration import Calibration

        return Calibration(file, self._settings, self._corpus, self._chunks)

    def run(self, spec: str) -> "Importance":
        from quantkit.convert.resolve import resolve_model
        from quantkit.format import open_gguf

        with progress_bar("Preparing") as advance:
            path = resolve_model(spec, advance)
        with open_gguf(path) as file, progress_bar("Measuring") as advance:
            return self.prepare(file).run(advance)


def _rehearse(quantization: "Quantization", origin: "Origin", measurement: _Measurement | None) -> None:
    from quantkit.quantizer.report import tensor_lines
    from quantkit.quantizer.selection import warn_of_losses

    with progress_bar("Reading headers") as advance:
        header = origin.header(advance)
    result = quantization.plan(header)
    if measurement:
        measurement.prepare(header)
    warn_of_losses(result.choices)
    if lack := quantization.lack_of_importance(result.choices):
        logging.getLogger("quantkit").warning(lack)
    click.echo("".join(f"{printable(line)}\n" for line in tensor_lines(result)))
    _show(result, "Would write")


def _quantize(
    quantization: "Quantization", origin: "Origin", measurement: _Measurement | None, threads: int | None
) -> None:
    def check(header: "GGUFFile") -> None:
        quantization.check(header)
        if measurement:
            measurement.prepare(header)

    with progress_bar("Preparing") as advance:
        source = origin.open(advance, check)
    with source.header:
        if measurement:
            quantization.check(source.header, source.files)
            quantization = replace(quantization, importance=measurement.run(origin.spec))
        with progress_bar("Quantizing") as advance:
            result = quantization.run(source, threads, advance)
    _show(result, "Wrote")


def _show(result: "Result", verb: str) -> None:
    from quantkit.format.output import described
    from quantkit.quantizer.report import type_lines

    for line in [*type_lines(result), "", f"{verb} {described(result.files)}"]:
        click.echo(printable(line))
