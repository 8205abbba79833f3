"""From any form of MODEL to an engine, in one process or as a rank of a pipeline."""

import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from quantkit.errors import ArgumentError
from quantkit.format import GGUFFile, open_gguf
from quantkit.notices import no_notices
from quantkit.runtime.engine import Engine
from quantkit.runtime.fitting import announce_context, fitted
from quantkit.runtime.options.drafting import HEAD
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.precheck import precheck
from quantkit.sources.adapted import adapted
from quantkit.sources.drafts import draft_for
from quantkit.sources.projectors import projector_for
from quantkit.sources.resolve import resolve_model


def open_engine(
    model: str | os.PathLike[str], settings: Settings, progress: AbstractContextManager[Any] | None = None
) -> Engine:
    if settings.rank_split is not None:
        raise ArgumentError(
            "--rank-split shares layers among ranks. Start two or more with torchrun, or drop it."
        )

    def check(headers: GGUFFile) -> None:
        precheck(settings, adapted(headers, settings))
        if not isinstance(settings.mmproj, bool):
            projector_for(model, headers, settings.mmproj)

    with progress or nullcontext() as advance:
        file = open_gguf(resolve_model(model, advance, check))
        projector = projector_for(model, file, settings.mmproj, advance)
        draft = draft_for(file, settings.drafting, lambda name: open_gguf(resolve_model(name, advance)))
    engine = fitted(partial(Engine, adapted(file, settings), projector=projector, draft=draft), settings)
    announce_context(engine, settings)
    return engine


def open_pipeline(
    model: str | os.PathLike[str],
    settings: Settings,
    progress: AbstractContextManager[Any] | None = None,
    on_failure: Callable[[str], None] | None = None,
) -> Engine:
    """It returns on rank 0 alone. `on_failure` is for a caller that may be idle when another rank dies."""
    from quantkit.runtime.distributed.pipeline import join, telling_the_others
    from quantkit.runtime.distributed.ranks import Ranks

    def check(headers: GGUFFile) -> None:
        with no_notices():
            Engine(adapted(headers, settings), settings)

    ranks = Ranks()
    if not ranks.rank and (settings.drafting.model or HEAD in (settings.drafting.named or ())):
        logging.getLogger("quantkit").warning("A pipeline runs no draft model or head. It drafts by lookup.")
    settings = replace(settings, drafting=replace(settings.drafting, loads_head=False))
    with telling_the_others(ranks):
        with progress or nullcontext() as advance:
            file = open_gguf(resolve_model(model, advance, check))
            projector = projector_for(model, file, settings.mmproj, advance)
        engine = join(partial(Engine, adapted(file, settings), projector=projector), settings, ranks)
    if on_failure:
        ranks.failure.add_done_callback(lambda failure: on_failure(failure.result()))
    return engine
