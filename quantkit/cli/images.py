"""The options of the commands that take images."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from quantkit.checks import MAX_IMAGE_TOKENS


def projector_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `mmproj` and `image_max_tokens`, as `Settings` takes them."""

    @click.option(
        "-mm",
        "--mmproj",
        type=click.Path(path_type=Path),
        help="The projector that lets the model see images.  [default: the model's own, if one is found]",
    )
    @click.option(
        "--mmproj-auto/--no-mmproj",
        " /--no-mmproj-auto",
        default=True,
        show_default=False,
        help="Look for the model's projector, or take only text.",
    )
    @click.option(
        "--image-max-tokens",
        type=click.IntRange(1, MAX_IMAGE_TOKENS),
        help="Most tokens for one image.  [default: the model's own, up to half the context]",
    )
    @wraps(command)
    def with_projector(mmproj: Path | None, mmproj_auto: bool, **options: Any) -> None:
        if mmproj and not mmproj_auto:
            raise click.UsageError("--no-mmproj leaves out the projector that --mmproj gives. Drop one.")
        command(mmproj=mmproj or mmproj_auto, **options)

    return with_projector
