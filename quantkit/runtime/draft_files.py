"""Checks what is to draft for a model: its own head, a head in another file, or a second model."""

import logging
from dataclasses import replace
from pathlib import Path

from quantkit.errors import ArgumentError, FormatError, UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph import Ops
from quantkit.graph.recording import Architecture, Recording
from quantkit.graph.weights import Weights
from quantkit.models.decoder import Decoder
from quantkit.models.draft_head import WITH_HEADS, DraftHead, has_head
from quantkit.runtime.devices.cpu import memory as cpu_memory
from quantkit.runtime.devices.device import Capacity, Footprint
from quantkit.runtime.devices.gpu import memory as gpu_memory
from quantkit.runtime.options.drafting import HEAD, Drafting
from quantkit.runtime.options.settings import Settings

_LOG = logging.getLogger("quantkit")
_MOST_EXTRA_TOKENS = 128  # as in llama.cpp: the sizes of one family differ in a few added tokens
_TOKENS = "tokenizer.ggml.tokens"


def head_file_beside(path: Path, drafting: Drafting) -> Path | None:
    """`mtp-` and the model's name. If a head is asked for by name, any lone `mtp-` file will do."""
    if (own := path.with_name(f"mtp-{path.name}")).is_file():
        return own
    others = list(path.parent.glob("mtp-*.gguf")) if HEAD in (drafting.named or ()) else []
    return others[0] if len(others) == 1 else None


def is_head_file(file: GGUFFile) -> bool:
    names = file.tensors
    return any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names)


def with_head_from(file: GGUFFile, other: GGUFFile) -> GGUFFile:
    """The model, with the other's block. The rest of that file repeats the model's tensors."""

    def shape(one: GGUFFile) -> tuple[object, ...]:
        blocks = one.get(f"{one.architecture}.block_count", int)
        layers = blocks - one.get(f"{one.architecture}.nextn_predict_layers", int, 0)
        return layers, one.architecture, one.get(f"{one.architecture}.embedding_length", int)

    if shape(file) != shape(other):
        raise ArgumentError(
            "{} is the draft head of a {}-layer {} of width {}, but {} is a {}-layer {} of width {}. Use the "
            "head that was published with the model.".format(
                other.path, *shape(other), file.path, *shape(file)
            )
        )
    if file.architecture not in WITH_HEADS:
        raise UnsupportedError(
            f"quantkit does not run the draft head of {file.architecture}. Leave {other.path} out."
        )
    block = f"blk.{shape(file)[0]}."
    own = [name for name in file.tensors if name.startswith(block)]
    return file.with_tensors((one for one in other.tensors.values() if one.name.startswith(block)), own)


def head_of(file: GGUFFile, model: Architecture, ops: Ops, drafting: Drafting) -> DraftHead | None:
    """A head that nobody asked for never stops the model."""
    if not (isinstance(model, Decoder) and has_head(file, model.layer_count)):
        if HEAD in (drafting.named or ()):
            _LOG.warning("%s has no draft head that quantkit runs. -md gives an mtp- file.", file.path)
        return None
    head = DraftHead(model, file)
    try:
        recording_of(head, ops)
    except (FormatError, UnsupportedError) as error:
        if drafting.model or drafting.named:
            raise
        _LOG.warning("Not using the draft head. %s", error)
        return None
    return head


def recording_of(head: DraftHead, ops: Ops) -> Recording:
    return Recording(head, ops, range(head.layer_count, head.layer_count))


def footprint_of(file: GGUFFile, recording: Recording, capacity: Capacity, on_gpu: bool) -> Footprint:
    """With all of it on one device."""
    segments = [segment for _, segment in recording.cut(dict.fromkeys(recording.stages.values(), 0), {})]
    count = gpu_memory.footprint if on_gpu else cpu_memory.footprint
    return count(Weights(file), segments, capacity)


def check_vocabularies(file: GGUFFile, draft: GGUFFile) -> None:
    ours, theirs = (one.get(_TOKENS, list) for one in (file, draft))
    remedy = "A draft model must share the model's vocabulary: use a smaller one of the same family."
    if abs(len(ours) - len(theirs)) > _MOST_EXTRA_TOKENS:
        raise ArgumentError(
            f"{draft.path} has {len(theirs):,} tokens, and {file.path} has {len(ours):,}. {remedy}"
        )
    # Tunings rename reserved tokens, which costs a few guesses at most.
    differing = [token for token, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(differing) > min(_MOST_EXTRA_TOKENS, len(ours) // 100):
        token = differing[0]
        raise ArgumentError(
            f"{len(differing):,} tokens differ: token {token} is {theirs[token]!r:.40} in {draft.path}, and "
            f"{ours[token]!r:.40} in {file.path}. {remedy}"
        )


def draft_settings(settings: Settings, draft: GGUFFile, context: int) -> Settings:
    """The model's devices and threads, but none of what shapes its results or places its tensors."""
    trained, layers = draft.get(f"{draft.architecture}.context_length", int), settings.drafting.gpu_layers
    is_on_cpu = not settings.placement_options.allows_gpu
    plain = Settings(settings.device, settings.backend, min(context, trained), settings.threads)
    return replace(
        plain,
        gpu_layers=0 if layers is None and is_on_cpu else layers,
        op_offload=settings.op_offload,
        moe_cache_mib=0,
        fit_target=settings.fit_target,
        ram=settings.ram,
        vram=settings.vram,
        parallel=settings.parallel,
        ctx_checkpoints=2,
    )
