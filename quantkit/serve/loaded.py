"""A model in memory, with what answers its requests."""

import asyncio
import logging
from functools import cached_property

from quantkit.runtime.embed.embedder import Embedder
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.batch import Batch, Counts
from quantkit.serve.catalog import Card
from quantkit.serve.config import Config
from quantkit.serve.refusals import RequestError
from quantkit.serve.service import Service
from quantkit.serve.worker import Worker
from quantkit.text.tokenizer import Tokenizer

_LOG = logging.getLogger("quantkit")


class Loaded:
    """By its card's task, it has either a `service` and a `worker`, or an `embedder`."""

    service: Service
    embedder: Embedder

    def __init__(self, card: Card, engine: Engine, config: Config, counts: Counts) -> None:
        self.name, self.engine = card.name, engine
        self.worker: Worker | None = None
        self.turns = asyncio.Semaphore(config.slots)
        """For the embedder, whose calls each hold a thread."""
        if card.task != "generate":
            self.tokenizer = Tokenizer(engine.file)
            self.embedder = Embedder(engine, self.tokenizer)
            engine.load()
            return
        self.service = service = Service(engine, config, card.name)
        self.tokenizer = service.tokenizer
        if isinstance(chats := service.chats, str):
            _LOG.warning("Chat is off. %s", chats)
        else:
            chats.warn_of_unread(config.template_variables)
        batch = Batch(engine, config.slots, config.step_rows)
        batch.counts = counts
        if config.warm_up:
            batch.warm_up()
        self.worker = Worker(batch, engine.file, config.places)

    @cached_property
    def longest_first(self) -> list[bytes]:
        """The tokens' bytes."""
        tokens = (self.tokenizer.token_bytes(token, True) for token in range(self.tokenizer.vocab_size))
        return sorted(tokens, key=len, reverse=True)

    def check_health(self) -> None:
        if not self.worker:
            self.engine.file.check_unchanged()
            return
        self.worker.check_alive()
        if self.worker.batch.failure:
            raise RequestError("The latest step of the model failed. See the server's log.", status=503)

    def start(self) -> None:
        if self.worker:
            self.worker.start()

    def close(self) -> None:
        if self.worker:
            self.worker.stop()
