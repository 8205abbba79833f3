"""`quantkit pull`."""

import logging
from typing import TYPE_CHECKING

import click

from quantkit.cli.progress import progress_bar
from quantkit.cli.terminal import printable
from quantkit.errors import Error

if TYPE_CHECKING:
    from quantkit.format import GGUFFile


@click.command()
@click.argument("model")
def command(model: str) -> None:
    """Download a model, or update it.

    MODEL is owner/repo[@REVISION][:QUANT] on the Hugging Face hub, or the address of its page or file. A
    checkpoint is converted. If an update fails, the old copy stays.
    """
    from quantkit.sources.pulling import pull

    with progress_bar("Converting") as advance:
        path = pull(model, advance, _warn_if_it_cannot_run)
    click.echo(printable(f"{model} is ready: {path}"))


def _warn_if_it_cannot_run(headers: "GGUFFile") -> None:
    """It can still be inspected and quantized."""
    from quantkit.notices import no_notices
    from quantkit.runtime.options.settings import Settings
    from quantkit.runtime.precheck import precheck

    try:
        with no_notices():
            precheck(Settings(), headers)
    except Error as error:
        logging.getLogger("quantkit").warning("quantkit will not be able to run this model. %s", error)
