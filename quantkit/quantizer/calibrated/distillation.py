"""The step that `--effort high` adds: a finished model is tuned on the exact model's logits."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.files import cache_folder
from quantkit.format import GGUFFile
from quantkit.format.tensor import pieces
from quantkit.quantizer.algebra import Workers, started_workers
from quantkit.quantizer.calibrated.layers import Layer, Trial
from quantkit.quantizer.calibrated.resume import Records, key_of
from quantkit.quantizer.gradients import lacking_rules
from quantkit.quantizer.gradients.matrices import TRANSPOSED
from quantkit.quantizer.gradients.scratch import mapped_zeros
from quantkit.quantizer.quantization import ProgressBars
from quantkit.quantizer.source import gguf_source
from quantkit.quantizer.tuning.descent import Descent
from quantkit.quantizer.tuning.student import Student, factor_shapes
from quantkit.quantizer.tuning.targets import Targets

_LOG = logging.getLogger("quantkit")
_LEAST_CHUNKS = 4
_HELD_OUT = 16  # one chunk in so many
_REMEDY = "Use the default --effort."


def check(teacher: Trial) -> None:
    """Refuse, from the headers, what cannot be tuned."""
    path = teacher.file.path
    if teacher.engine.pooling:
        raise UnsupportedError(f"{path} gives vectors or scores, and tuning needs logits. {_REMEDY}")
    if lacking := lacking_rules(teacher):
        raise UnsupportedError(
            f"{path} cannot be tuned, since quantkit has no gradient for its {', '.join(lacking)}. {_REMEDY}"
        )
    if len(teacher.chunks) < _LEAST_CHUNKS:
        raise ArgumentError(
            f"Tuning needs at least {_LEAST_CHUNKS} chunks, and there are {len(teacher.chunks)}. Give more "
            "text, a larger --chunks or a smaller -c."
        )


def room(teacher: Trial, student_bytes: int) -> int:
    """What `tune` needs in its folder, at most, for a student of that size."""
    shapes = factor_shapes(teacher)
    transposes = sum(
        teacher.file.tensors[name].size for name in teacher.running() & teacher.file.tensors.keys()
    )
    states = 4 * teacher.recording(-1).output.width * len(teacher.chunks[0])
    parameters = sum(rows * columns for rows, columns in shapes.values())
    return (
        student_bytes
        + transposes * TRANSPOSED.block_bytes // TRANSPOSED.block_size
        + states * max(teacher.layer_count + 1, len(teacher.chunks))
        + 40 * parameters  # four arrays, and two snapshots of three
    )


def tune(student: GGUFFile, teacher: Trial, folder: Path, progress_bar: ProgressBars) -> GGUFFile:
    """Gives the student with tuned tensors, or itself if those do no better on the chunks that are held out.

    `folder` is for this alone. It holds the work, which the same call resumes after an interruption.
    """
    check(teacher)
    chunks, steps = teacher.chunks, len(teacher.chunks) - -(-len(teacher.chunks) // _HELD_OUT)
    records = Records(folder, key_of(gguf_source(teacher.file), teacher, _digest(student)))
    records.clear(keep_own=True)
    with student.reading(), teacher.file.reading(), started_workers(teacher.threads) as workers:
        with progress_bar("Running the exact model") as advance:
            targets = _targets(teacher, workers, folder, advance)
        model = Student(Trial(student, teacher.settings, chunks), workers, folder)
        work = mapped_zeros(folder, (4, model.size), np.float32)
        gradient, state, first = work[0], work[1:], 0
        if snapshot := records.snapshot():
            first, state[:] = snapshot[0], snapshot[1]["state"]
            _LOG.info("Resuming after %d step(s) of tuning, from %s.", first, folder)
        del snapshot
        descent, held_out = Descent(state, model.parts.values()), range(steps, len(chunks))
        with progress_bar("Tuning") as advance:
            advance(first, len(chunks))
            before = np.mean([model.divergence(chunks[index], targets[index]) for index in held_out])
            for index in range(first, steps):
                model.take(descent.parameters)
                descent.step(
                    index + 1, model.differentiate(chunks[index], targets[index], gradient), gradient
                )
                records.offer_snapshot(index + 1, {"state": state})
                advance(index + 1, len(chunks))
            model.take(descent.average)
            after = np.mean([model.divergence(chunks[index], targets[index]) for index in held_out])
    records.clear()
    figures = f"on {len(held_out)} held-out chunk(s) the KL divergence went from {before:.4g} to {after:.4g}"
    if after < before:
        _LOG.info("Tuned in %d steps: %s.", steps, figures)
        return model.tuned(descent.average)
    _LOG.warning("Tuning did not help, so the model stays as it was: %s.", figures)
    return student


def _digest(file: GGUFFile) -> str:
    """Of its contents, since a run that resumes writes it anew."""
    digest = hashlib.sha256()
    for tensor in file.tensors.values():
        for piece in pieces(tensor):
            digest.update(piece.data)
    return digest.hexdigest()


def _targets(teacher: Trial, workers: Workers, folder: Path, progress: Callable[[int, int], None]) -> Targets:
    """The cache keeps those of the last model and text, for further sizes."""
    records = Records(cache_folder() / "logits", key_of(gguf_source(teacher.file), teacher))
    if kept := records.load("targets"):
        return Targets(**kept)
    layer = Layer(teacher, -1, workers)
    hidden = mapped_zeros(folder, (*teacher.chunks.shape, layer.output.width), np.float32)
    hidden[:] = layer.embed(teacher.chunks)
    for index in range(teacher.layer_count):
        progress(index, teacher.layer_count + 1)
        Layer(teacher, index, workers).advance(hidden)
    layer = Layer(teacher, teacher.layer_count, workers)
    parts = [Targets.of(logits) for (logits,) in layer.watch(hidden, [layer.output])]
    targets = Targets(np.stack([one.tokens for one in parts]), np.stack([one.probabilities for one in parts]))
    records.clear()
    records.save("targets", vars(targets))
    return targets
