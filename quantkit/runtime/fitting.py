"""The default context: the trained one, as far as memory allows."""

import logging
from collections.abc import Callable
from dataclasses import replace

from quantkit.notices import no_notices
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.growth import grown_context
from quantkit.runtime.placement.placer import Placer

_LOG = logging.getLogger("quantkit")


def default_context(engine: Engine, settings: Settings, placer: Placer | None = None) -> int:
    """The engine was given no context, and so has the least."""
    if engine.reach <= engine.context:
        return engine.context
    needs_gpu = settings.insists_on_gpu or settings.placement_options.needs_gpu
    placer = placer or engine.placer()
    base = placer.place(engine.context)
    home, size = engine.vision.home_in(base) if engine.vision else (CPU, 0)
    reserved = {} if home == CPU else {home: size}  # the CPU's share counts the image encoder already
    return grown_context(placer, base, engine.context, engine.reach, reserved, may_lose_gpus=not needs_gpu)


def fitted(make: Callable[[Settings], Engine], settings: Settings) -> Engine:
    """The graph is recorded anew for the context that is chosen, since RoPE and windows can depend on it."""
    if settings.context is not None:
        return make(settings)
    with no_notices():
        context = default_context(make(settings), settings)
    return make(replace(settings, context=context))


def announce_context(engine: Engine, settings: Settings) -> None:
    if settings.context is None and engine.context < engine.reach:
        _LOG.info(
            "The context is %s of the model's %s tokens, to suit the free memory. -c sets another.",
            f"{engine.context:,}",
            f"{engine.reach:,}",
        )
