"""Tunes a file that the default effort wrote, to the tensors that `--effort high` would have given.

python -m bench.tuning model-F16.gguf default.gguf tuned.gguf
"""

import logging
from pathlib import Path

import click

from quantkit.cli.progress import progress_bar
from quantkit.convert.editing import copied_tensors
from quantkit.format import open_gguf, write_gguf
from quantkit.quantizer.calibrated.distillation import tune
from quantkit.quantizer.calibrated.measurement import Measurement, resume_folder
from quantkit.quantizer.texts import Texts
from quantkit.runtime.options.settings import Settings

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("base", type=_FILE)
@click.argument("default", type=_FILE)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--calibration", "texts", multiple=True, default=["auto"])
@click.option("--chunks", type=int)
@click.option("-c", "size", default=512)
@click.option("-t", "threads", type=int)
def main(
    base: Path,
    default: Path,
    output: Path,
    texts: list[str],
    chunks: int | None,
    size: int,
    threads: int | None,
) -> None:
    measurement = Measurement(
        Texts(texts), Settings(device="cpu", context=size, threads=threads), chunks, "high", progress_bar
    )
    with open_gguf(base) as exact, open_gguf(default) as student:
        tuned = tune(student, measurement.trial(exact), resume_folder(output), progress_bar)
        write_gguf(output, student.metadata.fields, copied_tensors(tuned))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    main()
