"""One rank's layers, between its neighbours.

A step goes down the line with its hidden states, and logits come back from the end. Nobody waits for a step
that asks for no logits, so the ranks work on successive chunks of a prompt at once.
"""

from contextlib import suppress
from functools import partial
from typing import NoReturn

import numpy as np
import safetensors.numpy

from quantkit.errors import RankError
from quantkit.runtime.cache.step import Step, Store
from quantkit.runtime.devices.device import Bytes, Floats
from quantkit.runtime.distributed.messages import Message, message_of, step_in
from quantkit.runtime.distributed.ranks import Ranks
from quantkit.runtime.plan import Plan


class Stage:
    """A `Runner` on rank 0. Each rank keeps the snapshots of its own windows.

    A message is a step, or asks to `read` or `write` a page or slot. An empty one ends the run.
    """

    def __init__(self, plan: Plan, ranks: Ranks, width: int) -> None:
        """`width` is that of the last rank's result."""
        self.rows: int = min(ranks.gather("rows", plan.rows))
        self.layout = repr(ranks.gather("layouts", plan.layout))
        self._plan, self._ranks, self._width = plan, ranks, width
        self._before, self._after = ((ranks.rank + move) % ranks.count for move in (-1, 1))
        self._copies: list[tuple[int, int, bool]] = []
        """Of pages. They travel with the next message."""

    def copy_page(self, source: int, target: int, windowed: bool = False) -> None:
        self._plan.copy_page(source, target, windowed)
        self._copies.append((source, target, windowed))

    def run(self, step: Step) -> Floats:
        answer = self._ask(message_of(step) | {"rows": self._plan.run(step)})
        return answer["rows"] if answer else np.empty((0, self._width), np.float32)

    def read(self, kind: Store, number: int) -> Bytes:
        request = {"read": np.array([kind.value, number]), "data": np.empty(0, np.uint8)}
        return self._ask(self._serve(request))["data"]

    def write(self, kind: Store, number: int, data: Bytes) -> None:
        self._ask(self._serve({"write": np.array([kind.value, number]), "data": data}))

    def _ask(self, message: Message) -> Message:
        """Asking and hearing back are one task, so an interrupt leaves no answer on the way."""
        copies, self._copies = np.array(self._copies, np.int64), []

        def exchange() -> Message:
            self._send(message | {"copies": copies})
            return self._receive() if _is_answered(message) else {}

        return self._ranks.call(exchange)

    def _serve(self, message: Message) -> Message:
        """Does this rank's part, and gives what the next one needs."""
        if "rows" in message:
            return message | {"rows": self._plan.run(step_in(message), message["rows"])}
        value, number = message["read" if "read" in message else "write"].tolist()
        kind, data = Store(value), message["data"]
        if "read" in message:
            return message | {"data": np.concatenate([data, self._plan.read(kind, number)])}
        self._plan.write(kind, number, data[: (size := self._plan.item_bytes(kind))])
        return message | {"data": data[size:]}

    def follow(self) -> NoReturn:
        ranks = self._ranks
        while message := ranks.call(self._receive):
            for source, target, windowed in message["copies"].tolist():
                self._plan.copy_page(source, target, bool(windowed))
            message = self._serve(message)
            if self._after:
                ranks.call(partial(self._send, message))
            elif _is_answered(message):
                ranks.call(
                    partial(self._send, {key: message[key] for key in {"rows", "data"} & set(message)})
                )
        ranks.call(partial(self._send, {}))
        ranks.leave()
        raise SystemExit(0)

    def dismiss(self) -> None:
        """The word goes all the way round, so that rank 0, which may hold the store, is the last to go."""
        with suppress(RankError):
            self._ranks.call(partial(self._send, {}))
            self._ranks.call(self._receive)
        self._ranks.leave()

    def _send(self, message: Message) -> None:
        """`rows` go by themselves, since they may go from GPU to GPU."""
        arrays = {name: np.ascontiguousarray(array) for name, array in message.items()}
        rows = arrays.pop("rows", np.empty((0, 0), np.float32))
        rest = np.frombuffer(bytearray(safetensors.numpy.save(arrays)), np.uint8)
        self._ranks.send(np.array([len(rest), *rows.shape], np.int64), self._after)
        self._ranks.send(rest, self._after)
        if len(rows):
            self._ranks.send(rows, self._after)

    def _receive(self) -> Message:
        receive = partial(self._ranks.receive, source=self._before)
        size, *shape = receive(np.empty(3, np.int64)).tolist()
        message = safetensors.numpy.load(receive(np.empty(size, np.uint8)).tobytes())
        return message | ({"rows": receive(np.empty(shape, np.float32))} if shape[0] else {})


def _is_answered(message: Message) -> bool:
    return "read" in message or len(message.get("logit_rows", ())) > 0
