"""Tries a model's headers before hours go into downloading or converting its weights."""

import logging

from quantkit.format import GGUFFile
from quantkit.notices import no_notices
from quantkit.runtime.engine import Engine
from quantkit.runtime.loading import check_room
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.wording import size_text

_LOG = logging.getLogger("quantkit")


def precheck(settings: Settings, file: GGUFFile) -> None:
    """Refuses what loading would. Notices are left to loading, but for one that may change the choice."""
    with no_notices():
        engine = Engine(file, settings)
        placer = engine.placer()
        check_room(file, layout := placer.place(engine.context), placer, settings)
    if (excess := layout.shares[CPU].excess) > 0:
        _LOG.warning(
            "%s needs %s more RAM than is free, so it will run slowly. `quantkit plan` shows what fits.",
            file.path,
            size_text(excess),
        )
