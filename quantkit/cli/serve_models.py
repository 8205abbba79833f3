"""The models of `serve`. Whatever must be downloaded or converted is, before the port opens."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from quantkit.cli.engine import engine_for
from quantkit.cli.terminal import printable
from quantkit.errors import ArgumentError, Error
from quantkit.notices import no_notices
from quantkit.opening import open_engine
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.serve.catalog import Card, plain_name
from quantkit.sources.listing import Stored, cached_models, models_in


def lone_card(model: str, aliases: tuple[str, ...], settings: Settings, *, may_sleep: bool) -> Card:
    engine = engine_for(model, settings)
    return Card.of(aliases or (_name(model),), engine, _reopener(engine, settings) if may_sleep else None)


def several_cards(models: Sequence[str], folder: Path | None, settings: Settings) -> list[Card]:
    cards = [_card(_name(model), partial(engine_for, model), settings, is_quiet=False) for model in models]
    names = [plain_name(card.name) for card in cards]
    if twins := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(printable(f"Two models have the name {twins[0]}. Rename one."))
    cards += _usable(models_in(folder) if folder else (), settings, set(names))
    if not cards:
        raise ArgumentError(f"There is no model in {folder} to serve. Name one: quantkit serve MODEL.")
    return cards


class ModelsOnDisk:
    """Those of `quantkit list`. Each file is opened once, until `pull` replaces it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cards: dict[tuple[Stored, int], list[Card]] = {}

    def first_cards(self) -> list[Card]:
        if not (cards := self.cards()):
            raise ArgumentError("There is no model in the cache to serve. Name one: quantkit serve MODEL.")
        return cards

    def cards(self) -> list[Card]:
        known, self._cards, taken = self._cards, {}, set[str]()
        for stored in cached_models():
            with suppress(OSError):  # it has just been removed
                key = stored, stored.path.stat().st_mtime_ns
                self._cards[key] = known[key] if key in known else [*_usable([stored], self._settings, taken)]
                taken.update(plain_name(card.name) for card in self._cards[key])
        return [card for cards in self._cards.values() for card in cards]


def _usable(found: Iterable[Stored], settings: Settings, taken: set[str]) -> Iterable[Card]:
    for name, path, projector in found:
        try:
            if plain_name(name) in taken:
                raise ArgumentError("Another model has its name.")
            own = replace(settings, mmproj=projector) if projector and settings.mmproj else settings
            yield _card(name, partial(open_engine, path), own, is_quiet=True)
            taken.add(plain_name(name))
        except Error as error:
            logging.getLogger("quantkit").warning("Leaving out %s. %s", name, error)


def _card(name: str, first: Callable[[Settings], Engine], settings: Settings, *, is_quiet: bool) -> Card:
    # Among several models, the context and its stretching are meant for those that generate.
    plain = replace(
        settings, context=None, rope_scaling=None, rope_scale=None, yarn_orig_ctx=None, rope_freq_base=None
    )
    with no_notices() if is_quiet else nullcontext():
        engine = first(plain)
    with engine.file, no_notices():
        reopen = _reopener(engine, plain if engine.pooling else settings)
        with (again := reopen()).file:
            return Card.of((name,), again, reopen)


def _reopener(engine: Engine, settings: Settings) -> Callable[[], Engine]:
    """It has the paths of the files, so that no request can lead to the hub."""
    projector = engine.vision.projector.file.path.absolute() if engine.vision else False
    if settings.drafting.model and engine.draft_file:
        drafting = replace(settings.drafting, model=engine.draft_file.path.absolute())
        settings = replace(settings, drafting=drafting)
    return partial(open_engine, engine.file.path.absolute(), replace(settings, mmproj=projector))


def _name(model: str) -> str:
    return Path(os.path.abspath(model)).name if os.path.exists(model) else model
