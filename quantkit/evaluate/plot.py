"""A comparison as a picture: divergence, agreement and speed against size."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.errors import ArgumentError, StorageError, UnsupportedError
from quantkit.evaluate.card import Report, size_unit
from quantkit.files import atomic_path, check_replaceable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = ("png", "svg", "pdf")
_LEAST_KL = 1e-6  # the table's last digit; a logarithmic axis has no zero
_LONGEST_LABEL = 40


@dataclass(frozen=True)
class Plot:
    """Checked when made, so that nothing is measured in vain."""

    path: Path

    def __post_init__(self) -> None:
        if self._format not in _FORMATS:
            raise ArgumentError(f"Cannot tell the format of {self.path}. End it in .png, .svg or .pdf.")
        if find_spec("matplotlib") is None:
            raise UnsupportedError('--plot needs matplotlib. In the clone, run: pip install ".[plot]"')
        if not (os.path.isdir(self.path.parent) and os.access(self.path.parent, os.W_OK)):
            raise StorageError(
                f"Cannot write {self.path}: {self.path.parent} is no folder that you can write to."
            )
        check_replaceable(self.path)

    @property
    def _format(self) -> str:
        return self.path.suffix.lower()[1:]

    def draw(self, report: Report) -> None:
        """The base is left out, since its size would push the others into a corner."""
        from matplotlib.figure import Figure

        base, *rows = report.rows
        rows.sort(key=lambda row: row.size_bytes)
        unit, scale = size_unit(report.rows)
        sizes, labels = [row.size_bytes / scale for row in rows], short_names([row.name for row in rows])
        found = [row.divergence for row in rows if row.divergence]
        speeds = [row.decode_tokens_per_s for row in rows if row.decode_tokens_per_s]
        count = 2 + bool(speeds)
        figure = Figure((4.5 * count, 4.2), dpi=150, layout="constrained")
        figure.suptitle(f"Compared with {_shown(base.name)}", parse_math=False)
        kl, top, *rest = (figure.add_subplot(1, count, place + 1) for place in range(count))

        def points(axes: "Axes", title: str, values: Sequence[float], label: str = "") -> None:
            axes.plot(sizes, values, "o", label=label)
            axes.set(title=title, xlabel=f"File size, {unit}")
            axes.margins(0.18)
            axes.grid(alpha=0.3)
            for text, place in zip(labels, zip(sizes, values, strict=True), strict=True):
                axes.annotate(
                    text, place, (0, -12), textcoords="offset points", ha="center", size=8, parse_math=False
                )

        def nats(name: str) -> list[float]:
            return [max(getattr(one, name), _LEAST_KL) for one in found]

        kl.set_yscale("log")
        points(kl, "KL divergence, nats (lower is better)", nats("kl_mean"), "Mean")
        kl.plot(sizes, nats("kl_worst_chunk"), "^", label="Worst chunk", fillstyle="none")
        kl.plot(sizes, nats("kl_p99"), "x", label="99th percentile")
        kl.legend(fontsize=8)
        points(top, "Same top token, %", [100 * one.top1_agreement for one in found])
        for axes in rest:
            points(axes, "Decode tokens/s", speeds)
            axes.set_ylim(0, 1.15 * max(speeds))
        with atomic_path(self.path) as partial, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(partial, format=self._format)


def short_names(names: Sequence[str]) -> list[str]:
    """Without the model's name, which they share: Q4_K_M for model-Q4_K_M.gguf."""
    stems = [re.sub(r"(?i)\.gguf$", "", name) for name in names]
    shared = re.match(r"(.*[-:])?", os.path.commonprefix(stems))  # noqa: RUF071 (they are no paths)
    start = shared.end() if shared else 0
    return [_shown(stem[start:] or stem) for stem in stems]


def _shown(name: str) -> str:
    text = "".join(letter if letter.isprintable() else "?" for letter in name)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[-_LONGEST_LABEL:]}"
