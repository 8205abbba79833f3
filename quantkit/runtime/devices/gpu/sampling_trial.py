"""The trial of sampling on the card."""

from dataclasses import dataclass

import numpy as np

from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.shortlist import Shortlister
from quantkit.kernels.gpu.launch import Rows
from quantkit.kernels.gpu.paths import FastPath
from quantkit.reference.shortlists import EDIT, MOST_LISTED, Draw, Request, Shortlist, shortlist_of

_COLUMNS = 9001  # three blocks to a row
_EDITED = 500


@dataclass(frozen=True)
class SamplingTrial:
    def __str__(self) -> str:
        return "sampling"

    def run(self, backend: GpuBackend, rng: np.random.Generator) -> str | None:
        if FastPath.SAMPLING in (gpu := backend.gpu).avoided:
            return None
        edits = np.zeros(_EDITED, EDIT)
        edits["id"] = rng.permutation(_COLUMNS)[:_EDITED]
        for name in ("bias", "loss", "penalty", "dry"):
            edits[name] = rng.uniform(0.5, 2, _EDITED)
        tokens = gpu.allocate(4 * (rows := 3))
        shortlister = Shortlister(gpu, tokens, rows)
        for counts, last in (((1, 40, MOST_LISTED), 0), ((40, 1, 3), np.inf)):  # buffers are used again
            logits = rng.standard_normal((rows, _COLUMNS), np.float32).round(1)  # with ties
            requests = [
                Request(counts[0], _COLUMNS - 7, None, Draw(0.9, 0.5, 0.7, rng.random())),
                Request(counts[1], _COLUMNS),
                Request(counts[2], _COLUMNS, edits, Draw(1, 0, 1.5, rng.random())),
            ]
            logits[1, -1] = last
            shortlister.ask(Rows(gpu.upload(logits), _COLUMNS), _COLUMNS, requests)
            answers, fed = shortlister.answers(), gpu.download(tokens, (rows,), np.int32).tolist()
            for got, token, row, request in zip(answers, fed, logits, requests, strict=True):
                if not (got and got.token == token and _is_right(got, row, request)):
                    return "chose wrong tokens"
        return None


def _is_right(got: Shortlist, logits: np.typing.NDArray[np.float32], request: Request) -> bool:
    if not (got.is_finite and np.isfinite(logits).all()):
        return got.is_finite == np.isfinite(logits).all().item()
    want = shortlist_of(logits, request)
    is_a_guess = want.is_certain and not got.is_certain and got.token in want.ids
    return (
        np.array_equal(got.ids, want.ids)
        and np.array_equal(got.scores, want.scores)
        and (got.token == want.token or is_a_guess)
        and abs(got.total / want.total - 1) < 1e-3
    )
