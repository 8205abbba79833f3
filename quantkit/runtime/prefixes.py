"""Opens the folder of prefixes, with a digest of all that shapes a model's cache."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from functools import cache
from itertools import chain
from pathlib import Path

from quantkit import checks
from quantkit.format import GGUFFile
from quantkit.graph.recording import Recording
from quantkit.graph.rope import Rope
from quantkit.kernels import names
from quantkit.reference import formulas
from quantkit.runtime.cache.disk import Archive
from quantkit.runtime.cache.folder import Folder
from quantkit.runtime.cache.runner import Runner
from quantkit.runtime.options.settings import Settings

_DEFAULT_MIB = 8192
_SAMPLED_BYTES = 256
# Any other setting is in the digest. What these change shows in the graph, or in the runner's layout.
_NEUTRAL = {
    *("device", "threads", "gpu_layers", "cpu_moe", "n_cpu_moe", "tensor_split", "override_tensor"),
    *("placement", "rank_split", "context", "parallel", "cache_type_k", "cache_type_v", "swa_full"),
    *("ctx_checkpoints", "cache_ram", "prompt_cache", "cache_disk", "pooling", "mmproj", "lora"),
    *("threads_batch", "op_offload", "moe_cache_mib", "fit_target"),
    "drafting",
}


def open_archive(
    files: Sequence[GGUFFile], recording: Recording, settings: Settings, runner: Runner
) -> Archive | None:
    """`files` are the model's and its projector's."""
    if settings.prefix_folder is None:
        return None
    digest = hashlib.sha256(_code_digest())
    for part in (runner.layout, *chain(*map(_weights, files)), *_graph(recording), *_options(settings)):
        digest.update(ascii(part).encode() + b"\n")
    limit = _DEFAULT_MIB if settings.cache_disk is None else settings.cache_disk
    return Archive(Folder(settings.prefix_folder, math.inf if limit < 0 else limit << 20), digest.digest())


@cache
def _code_digest() -> bytes:
    """In place of the version, which stays the same from commit to commit."""
    digest = hashlib.sha256()
    # A module of each top folder: `kernels` and `reference` lie beside the package in a checkout.
    for folder in (Path(module.__file__ or "").parent for module in (checks, names, formulas)):
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh"):
                digest.update(path.read_bytes())
    return digest.digest()


def _stamps(path: Path) -> list[tuple[int, int]]:
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]


def _weights(file: GGUFFile) -> Iterator[object]:
    """Reading them all would take too long. Samples tell files apart where a packager has fixed the times."""
    yield from (_stamps(shard) for shard in file.shards if shard.exists())
    yield [item for item in file.metadata.items() if not item[0].startswith("tokenizer.")]
    with file.reading():
        for name, tensor in file.tensors.items():
            yield name, tensor.type, tensor.shape, tensor.data.reshape(-1)[:_SAMPLED_BYTES].tobytes()
            tensor.release(0, _SAMPLED_BYTES)


def _graph(recording: Recording) -> Iterator[object]:
    """RoPE's frequencies can depend on the context."""
    for node in recording.nodes:
        yield type(node).__name__, node.weights
        for name, value in vars(node).items():
            if isinstance(value, Rope):
                yield value.frequencies.tobytes(), value.magnitude
            elif isinstance(value, int | float) and name != "serial":
                yield value


def _options(settings: Settings) -> Iterator[object]:
    """With the files that they name, such as an adapter's."""

    def spelled(value: object) -> object:
        if isinstance(value, dict | list | tuple):
            return list(map(spelled, value.items() if isinstance(value, dict) else value))
        if isinstance(value, str | os.PathLike) and os.path.exists(path := os.path.expanduser(value)):
            return os.path.realpath(path), _stamps(Path(path))
        return value

    yield [spelled([each.path, each.scale]) for each in settings.adapters]
    yield from (spelled(getattr(settings, f.name)) for f in fields(settings) if f.name not in _NEUTRAL)
