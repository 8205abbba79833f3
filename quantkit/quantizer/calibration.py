"""Measures importance by running a model over a text, with a tap on each distinct input of a matrix."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit import graph
from quantkit.errors import NumericError
from quantkit.format import GGUFFile
from quantkit.graph.derived import source_of
from quantkit.quantizer.importance import Entry, Importance
from quantkit.runtime.devices.device import Floats
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from quantkit.text.chunks import Chunks

_LOG = logging.getLogger("quantkit")


class Calibration:
    """Construction checks the model, and loads no weight. `datasets` names the texts of the chunks."""

    def __init__(
        self,
        file: GGUFFile,
        settings: Settings,
        chunks: Chunks,
        datasets: tuple[str, ...],
        *,
        with_head: bool = False,
    ) -> None:
        self._engine = Engine(file, replace(settings, ctx_checkpoints=0))  # no chunk resumes another
        self._chunks, self._datasets, self._with_head = chunks, datasets, with_head
        self.entries: dict[str, Entry] = {}
        self._siblings: dict[tuple[graph.Node, graph.Node | None], Entry] = {}
        nodes = self._engine.recording.nodes
        skipped = set() if with_head else graph.logit_nodes(nodes)
        for node in nodes:
            if node not in skipped:
                self._watch(node)

    def _watch(self, node: graph.Node) -> None:
        match node:
            case graph.Matmul() if ".lora_" not in node.weight:
                if (node.x, None) not in self._siblings:
                    self._siblings[node.x, None] = self._tapped(node.weight, node.x.width)
                self.entries[node.weight] = self._siblings[node.x, None]
            case graph.Experts():
                shared = self._tapped_experts(node.up, node.router.experts, node.x.width)
                self.entries |= dict.fromkeys(node.projections, shared)
                self.entries[node.down] = self._tapped_experts(
                    node.down, node.router.experts, node.inner_width
                )
            case graph.HeadMatmul() if source_of(node.weight) == node.weight:
                entry = self.entries[node.weight] = _empty(1, node.heads * node.columns)
                self._engine.taps[node.weight] = partial(_add_heads, entry, node.heads)
            case graph.HeadMatmul(x=graph.Attention(k=graph.Join(front=graph.RmsNorm() as latent))):
                # The file's one matrix for keys and values multiplies the latent, which we cache as it is.
                self.entries[source_of(node.weight)] = self._tapped(latent.gain.weight, latent.width)

    def _tapped(self, name: str, columns: int) -> Entry:
        entry = _empty(1, columns)
        self._engine.taps[name] = partial(_add, entry, 0)
        return entry

    def _tapped_experts(self, name: str, experts: int, columns: int) -> Entry:
        entry = _empty(experts, columns)
        self._engine.taps.update({(name, expert): partial(_add, entry, expert) for expert in range(experts)})
        return entry

    def run(self, progress: Callable[[int, int], None] | None = None) -> Importance:
        """Call it once. `progress` is given the chunks done and their total."""
        engine, (count, size) = self._engine, self._chunks.shape
        engine.load()
        _LOG.info("Measuring importance on %s chunk(s) of %s tokens.", f"{count:,}", f"{size:,}")
        with np.errstate(over="ignore", invalid="ignore"):
            if self._with_head:
                self._rehearse()
            for done, chunk in enumerate(self._chunks):
                if progress:
                    progress(done, count)
                for _ in engine.logits_in_pieces(chunk.tolist(), 0 if self._with_head else size):
                    pass
                self._check_finite()
        return Importance(", ".join(self._datasets), self.entries, self._datasets, count, size)

    def _rehearse(self) -> None:
        """A full GPU repeats its first step with fewer rows of logits, which the taps would count twice."""
        next(self._engine.logits_in_pieces(self._chunks[0].tolist(), 0))
        for entry in self.entries.values():
            entry.sums[:] = entry.counts[:] = 0

    def _check_finite(self) -> None:
        for name, entry in self.entries.items():
            if not np.isfinite(entry.sums.max()):
                raise NumericError(
                    f"{self._engine.file.path}: the input of {name} is NaN or infinite. The weights before "
                    "it are probably damaged: scan them with `quantkit inspect --check`."
                )


def _empty(rows: int, values: int) -> Entry:
    return Entry(np.zeros((rows, values), np.float32), np.zeros(rows))


def _add(entry: Entry, row: int, x: Floats) -> None:
    entry.sums[row] += np.einsum("tc,tc->c", x, x)
    entry.counts[row] += len(x)


def _add_heads(entry: Entry, heads: int, x: Floats) -> None:
    """A head's matrix may take only the first of its values."""
    used = x.reshape(len(x), heads, x.shape[1] // heads)[:, :, : entry.sums.size // heads]
    entry.sums[0] += np.einsum("thc,thc->hc", used, used).reshape(-1)
    entry.counts[0] += len(x)
