"""Samples the loss's gradient at the matrices that make attention's queries and keys.

Only a few directions of their output move the scores, so their rows have much to gain from making up for each
other. The gradients at other matrices point nearly everywhere alike.
"""

from collections.abc import Collection

import numpy as np

from quantkit import graph
from quantkit.quantizer.algebra import Workers
from quantkit.quantizer.calibrated.hessian import per_norm
from quantkit.quantizer.calibrated.layers import Tokens, Trial
from quantkit.quantizer.calibrated.resume import Records
from quantkit.quantizer.gradients import Product, lacking_rules, sample_gradients, states_bytes
from quantkit.runtime.devices.device import Floats

_CHUNKS, _TOKENS = 4, 256


def traced_chunks(trial: Trial) -> Tokens:
    return trial.chunks[trial.openings :][:_CHUNKS, :_TOKENS]


def disk_bytes(trial: Trial) -> tuple[int, int]:
    """Of the gradients' records, and of the temporary file that is there while they are sampled."""
    tokens, names, tensors = traced_chunks(trial).size, _scoring(trial), trial.file.tensors
    rows = sum(tensors[name].shape[0] for name in names & tensors.keys())
    return 2 * tokens * rows, states_bytes(trial, tokens) if names else 0


def _scoring(trial: Trial) -> set[str]:
    if trial.engine.pooling or lacking_rules(trial):
        return set()
    nodes = trial.engine.recording.nodes
    pending = [x for node in nodes if isinstance(node, graph.Attention) for x in (node.q, node.k) if x]
    found = set()
    while pending:
        if isinstance(node := pending.pop(), graph.Matmul):
            found.add(node.weight)
        elif isinstance(node, graph.Rowwise | graph.Columns | graph.Join | graph.Hadamard):
            pending += node.inputs
    return found


def _record(name: str) -> str:
    return "gradients-" + name.replace(".", "-")


class ScoreGradients:
    """They wait in the records. A model without logits or without a backward pass has none."""

    def __init__(self, trial: Trial, wanted: Collection[str], records: Records) -> None:
        self._trial, self._records = trial, records
        self._names = _scoring(trial).intersection(wanted)

    def sample(self, workers: Workers) -> None:
        if all(self._records.load(_record(name)) for name in self._names):
            return
        chunks = traced_chunks(self._trial)
        waiting: dict[str, list[Floats]] = {}

        def see(product: Product) -> None:
            if (name := product.weight) in self._names:
                # Their sizes vary so much that a few tokens would be all that counts.
                waiting.setdefault(name, []).append(product.gradient * per_norm(product.gradient))
                if len(waiting[name]) == len(chunks):
                    self._records.save(_record(name), {name: np.concatenate(waiting.pop(name), dtype="f2")})

        self._records.make_folder()
        sample_gradients(self._trial, chunks, workers, see, self._records.folder)

    def of(self, name: str) -> Floats | None:
        """[samples, rows]."""
        return self._records.require(_record(name), name).astype(np.float32) if name in self._names else None
