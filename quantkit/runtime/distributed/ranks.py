"""The processes that torchrun started: what they tell each other, and noticing when one is gone.

Calls into torch.distributed can block for ever, so a thread makes them while the caller waits for their end
or a failure. A second thread beats in the shared store, and a third counts how long each rank is silent.
"""

import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from queue import SimpleQueue
from typing import Any, TypeVar

from numpy.typing import NDArray

from quantkit.errors import ArgumentError, RankError, UnsupportedError

_Result = TypeVar("_Result")
_BEAT_SECONDS = 0.25
_JOIN_TIME = timedelta(minutes=5)
_IDLE_TIME = timedelta(days=3650)  # a chat may wait for its user, and the beats show who is alive
_REMEDY = "Its own output may say why. Start all ranks again."


def started_by_torchrun() -> bool:
    """With company. Other schedulers set WORLD_SIZE too, for jobs that are each on their own."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def _patience() -> int:
    """In beats."""
    text = os.environ.get("QUANTKIT_RANK_TIMEOUT") or "30"
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return round(float(text) / _BEAT_SECONDS)
    raise ArgumentError(f"QUANTKIT_RANK_TIMEOUT is {text!r}. Give 1 second or more, as a number.")


class Ranks:
    def __init__(self) -> None:
        self._patience = _patience()
        try:
            import torch
            import torch.distributed as distributed
        except ImportError as error:
            raise UnsupportedError('A pipeline needs torch. Install "quantkit[torch]".') from error
        if distributed.is_initialized():
            raise ArgumentError("A pipeline starts its own process group. Load it before any other is made.")
        self._torch, self._distributed = torch, distributed
        try:
            store, self.rank, self.count = next(distributed.rendezvous("env://", timeout=_JOIN_TIME))
            self._address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            prefix = f"quantkit/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._store = distributed.PrefixStore(prefix, store)
            # A client takes one call at a time, so the beats have their own.
            beats = distributed.PrefixStore(prefix, distributed.TCPStore(*self._address, timeout=_JOIN_TIME))
        except (RuntimeError, ValueError) as error:
            raise RankError(
                f"Cannot join the other ranks: {_first_line(error)} Start every one with torchrun."
            ) from error
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.host = socket.gethostname()
        self.failure: Future[str] = Future()
        """Gets the first that any rank meets."""
        self._own_failure, self._leaving, self._beats = "", threading.Event(), [0] * self.count
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        self._peer: int | None = None
        self._gpu_links: dict[tuple[int, int], tuple[Any, int]] = {}
        self._beating = threading.Thread(target=self._beat, args=(beats,), daemon=True)
        self._beating.start()
        for task in (self._watch, self._serve_calls):
            threading.Thread(target=task, daemon=True).start()

    def gather(self, topic: str, own: Any) -> list[Any]:
        """What each rank says on the topic. It travels as JSON: nothing that a rank sends is unpickled."""

        def exchange() -> list[Any]:
            keys = [f"{topic}/{rank}" for rank in range(self.count)]
            self._store.set(keys[self.rank], json.dumps(own))
            while not self._store.check(keys) and not self._leaving.wait(0.02):
                pass
            return [] if self._leaving.is_set() else [json.loads(self._store.get(key)) for key in keys]

        return self.call(exchange)

    def connect(self, first_gpu: int | None, last_gpu: int | None) -> None:
        """Given the GPUs, if any, of this rank's first and last layers. Between two GPUs, nccl is used."""
        distributed = self._distributed
        has_nccl = distributed.is_nccl_available() and self._torch.cuda.is_available()
        ends = self.gather("ends", [self.host, *((first_gpu, last_gpu) if has_nccl else (None, None))])

        def open_links() -> None:
            options = {"rank": self.rank, "world_size": self.count, "timeout": _IDLE_TIME}
            distributed.init_process_group("gloo", store=self._store, **options)
            for hop in gpu_hops(ends):
                group = distributed.new_group(list(hop), _IDLE_TIME, "nccl")  # every rank has to take part
                self._gpu_links[hop] = group, ends[self.rank][2 if hop[0] == self.rank else 1]

        self.call(open_links)

    def send(self, array: NDArray[Any], to: int) -> None:
        """Like `receive`, only inside `call`."""
        tensor, self._peer = self._torch.from_numpy(array), to
        if array.dtype.kind == "f" and (link := self._gpu_links.get((self.rank, to))):
            self._distributed.send(tensor.cuda(link[1]), to, link[0])
        else:
            self._distributed.send(tensor, to)

    def receive(self, array: NDArray[Any], source: int) -> NDArray[Any]:
        tensor, self._peer = self._torch.from_numpy(array), source
        if array.dtype.kind == "f" and (link := self._gpu_links.get((source, self.rank))):
            self._distributed.recv(landing := tensor.cuda(link[1]), source, link[0])
            tensor.copy_(landing)
        else:
            self._distributed.recv(tensor, source)
        return array

    def call(self, task: Callable[[], _Result]) -> _Result:
        """Tasks run in order, and to their end even if the caller is interrupted."""
        result: Future[_Result] = Future()
        if not self.failure.done():
            self._calls.put((task, result))
            either: list[Future[Any]] = [result, self.failure]
            wait(either, return_when=FIRST_COMPLETED)
        if result.done() and isinstance(error := result.exception(), RuntimeError):
            self.leave(
                f"The ranks cannot reach each other: {_first_line(error)} Check the network, and set "
                "GLOO_SOCKET_IFNAME to the interface that they share."
                if self._peer is None
                else f"Rank {self._peer} has ended, or cannot be reached. {_REMEDY}"
            )
        elif result.done() and not self._leaving.is_set():
            return result.result()
        raise RankError(self.failure.result())

    def leave(self, failure: str = "") -> None:
        """Tell the others of a failure, unless one of them was first."""
        self._own_failure = self._own_failure or failure
        self._leaving.set()
        self._beating.join(8 * _BEAT_SECONDS)
        if failure:
            self._fail(failure)

    def _fail(self, message: str) -> None:
        with suppress(InvalidStateError):  # only the first counts
            self.failure.set_result(message)

    def _serve_calls(self) -> None:
        while True:
            task, result = self._calls.get()
            try:
                result.set_result(task())
            except Exception as error:
                result.set_exception(error)

    def _beat(self, store: Any) -> None:
        with suppress(RuntimeError):  # the store is gone, which shows as this rank's own silence
            while not self._leaving.wait(_BEAT_SECONDS):
                self._beats = [
                    store.add(f"beats/{rank}", int(rank == self.rank)) for rank in range(self.count)
                ]
                if store.check(["failure"]):
                    return self._fail(store.get("failure").decode(errors="replace"))
            if self._own_failure:
                self._fail(store.compare_set("failure", "", self._own_failure).decode(errors="replace"))

    def _watch(self) -> None:
        """It counts its own ticks and not the clock's, so that a pause of this machine blames no other."""
        seen, silences = self._beats, [0] * self.count
        while max(silences) < self._patience and self._beating.is_alive():
            time.sleep(_BEAT_SECONDS)
            now = self._beats
            silences = [
                ticks + 1 if old == new else 0 for ticks, old, new in zip(silences, seen, now, strict=True)
            ]
            seen = now
        if self._leaving.is_set() or self.failure.done():
            return
        if not self._beating.is_alive() or 2 * silences[self.rank] >= self._patience:
            self.leave(f"The first machine, {self._address[0]}, has ended or cannot be reached. {_REMEDY}")
        else:
            seconds = self._patience * _BEAT_SECONDS
            self.leave(f"Rank {silences.index(max(silences))} has been silent for {seconds:g} s. {_REMEDY}")


def gpu_hops(ends: list[Any]) -> list[tuple[int, int]]:
    """From each rank's (host, first GPU, last GPU). nccl refuses two ranks on one card."""
    return [
        (rank, rank + 1)
        for rank, ((host, _, last), (next_host, first, _)) in enumerate(pairwise(ends))
        if None not in (last, first) and (host, last) != (next_host, first)
    ]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(". ") + "."
