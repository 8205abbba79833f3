"""Greedy and top-k sampling from logits in device memory. `src/shortlist.cu` has the method."""

import math
import struct
from collections.abc import Sequence

import numpy as np

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.streams import Event, Pinned
from quantkit.reference.shortlists import MOST_LISTED, Request, Shortlist

_POOL = 4096
SHORTLIST = CudaKernel.of("shortlist", MOST_LISTED, pool=_POOL)

_REQUEST = struct.Struct("<5i4x4f")
_NOT_FINITE, _CERTAIN = 0, 2
_HEAD_WORDS = 3


class Shortlister:
    """Takes one step's requests at a time. Waiting for their answers waits for no later work."""

    def __init__(self, gpu: Gpu, tokens: Buffer, rows: int) -> None:
        """Each of up to `rows` rows also leaves its token in `tokens`."""
        self._gpu, self._tokens, self._workspace = gpu, tokens, Workspace(gpu)
        self._arrivals, self._done = gpu.allocate(4 * rows), Event(gpu)
        gpu.zero(self._arrivals)
        gpu.load(SHORTLIST)
        self._pinned: Pinned | None = None
        self._places: list[tuple[int, int]] = []
        self._sizes: tuple[int, ...] = ()
        self._sent = b""

    def ask(self, logits: Rows, columns: int, requests: Sequence[Request | None]) -> None:
        message, words, edit_bytes = self._packed(requests)
        most = max(count for _, count in self._places)
        sizes = (logits.buffer.address, logits.stride, columns, len(requests), most, words, edit_bytes)
        with self._gpu as gpu:
            if sizes != self._sizes:
                self._sizes, self._sent = (), b""
                self._prepare(logits, *sizes[2:])
                self._sizes = sizes
            if message != self._sent:  # greedy rows ask the same every time
                self._sent = b""
                gpu.upload(np.frombuffer(message, np.uint8), self._message)
                self._sent = message
            gpu.run([self._launch])
            assert self._pinned
            self._pinned.download(self._answers)
            self._done.record()

    def _packed(self, requests: Sequence[Request | None]) -> tuple[bytes, int, int]:
        """With the words of the answers, and the bytes of the edits."""
        heads, tails, self._places = [], [], []
        words = edit_count = 0
        for request in requests:
            count, width, edits, draw = request or Request(0, 0)
            first = edit_count
            if edits is not None:
                tails.append(edits.tobytes())
                edit_count += len(edits)
            top_p, min_p, temperature, uniform = draw or (0, 0, 0, 0)
            drawing = top_p, math.log(min_p) if min_p else -math.inf, temperature, uniform
            heads.append(_REQUEST.pack(count, width, first, edit_count, words, *drawing))
            self._places.append((words, count))
            words += count and _HEAD_WORDS + 2 * count
        return b"".join(heads + tails), words, _room_for(sum(map(len, tails)))

    def _prepare(self, logits: Rows, columns: int, rows: int, most: int, words: int, edit_bytes: int) -> None:
        parts, head_bytes = blocks_for(columns, _POOL), rows * _REQUEST.size
        sizes = 4 * words, 8 * rows * parts * (most + 1), head_bytes + edit_bytes
        self._answers, partial, self._message = self._workspace.take(*sizes)
        if not self._pinned or self._pinned.array.size < 4 * words:
            self._pinned = Pinned(self._gpu, _room_for(4 * words))
        results = self._answers, self._tokens, partial, self._arrivals
        inputs = *strided(logits), columns, self._message, self._message.part(head_bytes)
        self._launch = Launch(SHORTLIST, rows * parts, *results, *inputs, parts, most)

    def answers(self) -> list[Shortlist | None]:
        self._done.synchronize()
        assert self._pinned
        words = self._pinned.array[: self._answers.size].view(np.int32).copy()
        floats, found = words.view(np.float32), list[Shortlist | None]()
        for start, count in self._places:
            if not count:
                found.append(None)
                continue
            state, ids, scores = words.item(start), start + _HEAD_WORDS, start + _HEAD_WORDS + count
            head = state != _NOT_FINITE, words.item(start + 1), state == _CERTAIN, floats.item(start + 2)
            found.append(Shortlist(*head, words[ids:scores], floats[scores : scores + count]))
        return found


def _room_for(size: int) -> int:
    """Sizes that keep changing take few allocations."""
    return size and 1 << size.bit_length()
