"""Loads the server's models when they are asked for, and unloads those that are idle or in the way."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

import psutil

from quantkit.errors import Error
from quantkit.notices import no_notices
from quantkit.runtime.generate.batch import Counts
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.hardware import PROMISED_BYTES, host_memory
from quantkit.serve.catalog import Card, Task, plain_name
from quantkit.serve.config import Config
from quantkit.serve.loaded import Loaded
from quantkit.serve.refusals import ClientGoneError, RequestError, full

_LOG = logging.getLogger("quantkit")
_Result = TypeVar("_Result")
_VERBS = {"generate": "generate text", "embed": "embed", "rerank": "rerank"}
_REMEDIES = {
    "generate": "Use a chat or base model.",
    "embed": "Use an embedding model, or start the server with --pooling.",
    "rerank": "Use a reranker.",
}
_LEAST_FREE_BYTES = 256 << 20
_ROOMY_CONTEXT = 32768  # a default context that memory cuts below this is worth another model's place


class Model:
    def __init__(self, card: Card) -> None:
        self.card, self.counts = card, Counts()
        self.loaded: Loaded | None = None
        self.planned_bytes = 0
        """The RAM that it takes while loaded, once its cache is full."""
        self.users = 0
        self.used_at, self.idle_seconds = time.monotonic(), math.inf
        self.is_leaving = False
        """New requests then wait behind the model that wants its place."""

    @property
    def context(self) -> int:
        return self.loaded.engine.context if self.loaded else self.card.context

    @property
    def seconds_left(self) -> float:
        return self.idle_seconds - (0 if self.users else time.monotonic() - self.used_at)


class Pool:
    """Its methods are for the event loop's thread. A request can only choose among the `cards`."""

    def __init__(self, cards: Sequence[Card], config: Config) -> None:
        self.config = config
        self.models: list[Model] = []
        """Those that are no longer offered too: one may still be answering."""
        self._known: dict[int, tuple[Card, Model]] = {}
        self._offer(cards)
        self._turn, self._released, self._waiting = asyncio.Lock(), asyncio.Event(), 0
        self._scanning = asyncio.Lock()
        self._own_bytes = _resident_bytes()
        if len(cards) == 1:
            self.models[0].loaded = Loaded(cards[0], cards[0].open(), config, self.models[0].counts)
            self.models[0].idle_seconds = self._idle_seconds(None)

    @property
    def loaded(self) -> list[Loaded]:
        return [model.loaded for model in self.models if model.loaded]

    async def refresh(self, wanted: str | None = None) -> None:
        """Catches up with `pull` and `rm`. A request for a model that is on offer need not."""
        if self.config.rescan and (wanted is None or (wanted and plain_name(wanted) not in self._named)):
            async with self._scanning:
                self._offer(await asyncio.to_thread(self.config.rescan))

    def _offer(self, cards: Sequence[Card]) -> None:
        for card in cards:
            if id(card) not in self._known:
                self.models.append(Model(replace(card, template=self.config.template or card.template)))
                self._known[id(card)] = card, self.models[-1]
        self.offered = [self._known[id(card)][1] for card in cards]
        self._named = {plain_name(name): model for model in self.offered for name in model.card.names}
        for model in set(self.models) - set(self.offered):
            model.idle_seconds = 0

    def find(self, name: str, task: Task | None = None) -> Model:
        """A lone model answers to any name, and the first one for the task answers to none."""
        if not self.offered or (name and len(self.models) > 1):
            model = self.named(name)
        else:
            model = next(
                (one for one in self.offered if one.card.task == (task or "generate")), self.offered[0]
            )
        if task and task != model.card.task:
            raise RequestError(f"{model.card.name} does not {_VERBS[task]}. {_REMEDIES[task]}", "model")
        return model

    def named(self, name: str) -> Model:
        if model := self._named.get(plain_name(name)):
            return model
        names = ", ".join(model.card.name for model in self.offered[:20]) or "none"
        message = f"The model {name[:100]!r} was not found. This server has {names}."
        raise RequestError(message, "model", status=404, code="model_not_found")

    @asynccontextmanager
    async def using(
        self, model: Model, keep_alive: float | None, until_gone: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[Loaded]:
        """No model is loaded, unloaded or held up for a client that has left."""
        if not model.loaded or model.is_leaving:
            await self._wait_for(model, until_gone)
        assert model.loaded
        model.users += 1
        model.idle_seconds = self._idle_seconds(keep_alive)
        try:
            yield model.loaded
        finally:
            model.users -= 1
            model.used_at = time.monotonic()
            self._released.set()

    def dismiss(self, model: Model) -> None:
        """Unloads it as soon as it is idle, if this server unloads models at all."""
        model.idle_seconds = self._idle_seconds(0)
        self.unload_idle()

    def unload_idle(self, *, watches_memory: bool = False) -> None:
        idle = [model for model in self._least_needed() if not model.users]
        for model in idle:
            if model.seconds_left <= 0:
                self._unload(model, "it is idle")
        is_crowded = watches_memory and len(self.loaded) > 1
        if is_crowded and idle and idle[0].loaded and host_memory(None).capacity < _LEAST_FREE_BYTES:
            self._unload(idle[0], "memory is short")

    def _idle_seconds(self, asked: float | None) -> float:
        if (usual := self.config.idle_seconds) is None:
            return math.inf
        seconds = usual if asked is None else asked
        return math.inf if seconds < 0 else seconds

    def _least_needed(self) -> list[Model]:
        loaded = (model for model in self.models if model.loaded)
        return sorted(loaded, key=lambda model: (model.users > 0, model.used_at))

    async def _wait_for(self, model: Model, until_gone: Callable[[], Awaitable[None]]) -> None:
        if self._waiting >= self.config.places:
            raise full("too many requests wait for a model to load")
        self._waiting += 1
        gone = asyncio.ensure_future(until_gone())
        gone.add_done_callback(lambda _: self._released.set())
        try:
            async with self._turn:
                if not (model.loaded or gone.done()):
                    await self._load(model, gone)
                if not model.loaded:
                    raise ClientGoneError
        finally:
            self._waiting -= 1
            gone.cancel()

    async def _load(self, model: Model, gone: asyncio.Future[None]) -> None:
        card, most = model.card, self.config.max_models or math.inf
        try:
            while self.loaded and (len(self.loaded) >= most or not await self._beside(_has_room, model)):
                await self._make_room(card, gone)
                if gone.done():
                    return
            loaded = await self._beside(self._opened, model)
        except (Error, MemoryError) as error:
            _LOG.warning("Cannot load %s. %s", card.name, error)
            message = f"{card.name} could not be loaded. See the server's log."
            raise RequestError(message, "model", status=503, code="model_not_loaded") from None
        model.loaded = loaded
        loaded.start()
        _LOG.info("Loaded %s, with a context of %s tokens.", card.name, f"{model.context:,}")

    async def _beside(self, work: Callable[[Model], _Result], model: Model) -> _Result:
        """In a thread, to which RAM is not free if the loaded models have yet to fill it."""
        planned = sum(other.planned_bytes for other in self.models if other.loaded)
        token = PROMISED_BYTES.set(max(planned - max(_resident_bytes() - self._own_bytes, 0), 0))
        try:
            return await asyncio.to_thread(work, model)
        finally:
            PROMISED_BYTES.reset(token)

    def _opened(self, model: Model) -> Loaded:
        engine = model.card.open()
        with no_notices():
            model.planned_bytes = engine.placer().place(engine.context).shares[CPU].footprint.total
        return Loaded(model.card, engine, self.config, model.counts)

    async def _make_room(self, card: Card, gone: asyncio.Future[None]) -> None:
        """Unloads one model, unless one leaves meanwhile. A reply that is under way is never cut off."""
        count = len(self.loaded)
        while not gone.done() and 0 < len(order := self._least_needed()) == count:
            if not order[0].users:
                self._unload(order[0], f"{card.name} needs its place")
                break
            if not any(model.is_leaving for model in order):
                order[0].is_leaving = True
            self._released.clear()
            await self._released.wait()
        for model in self.models:
            model.is_leaving = False

    def _unload(self, model: Model, why: str) -> None:
        assert model.loaded
        model.loaded.close()
        model.loaded = None
        gc.collect()  # its graph has cycles, and the next model is placed by the memory that is free
        _LOG.info("Unloaded %s: %s.", model.card.name, why)


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _has_room(model: Model) -> bool:
    """Whether it would run as well beside the loaded models as alone."""
    card = model.card
    with no_notices():
        engine = card.open()
        with engine.file:
            layout = engine.placer().place(engine.context)
    is_crowded_out = card.task == "generate" and len(layout.shares) > 1 and CPU in layout.homes
    return layout.fits and not is_crowded_out and engine.context >= min(card.context, _ROOMY_CONTEXT)
