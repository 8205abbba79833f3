"""The public functions. Each imports what it needs when called, which keeps `import quantkit` quick."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import quantkit.forking  # noqa: F401  (its hooks must be in place before the first import below)

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    from quantkit.format import GGUFFile
    from quantkit.quantizer.report import Quantized
    from quantkit.runtime.generate.model import Model
    from quantkit.runtime.options.adapters import Lora


def open(model: str | os.PathLike[str]) -> GGUFFile:
    """Open any form of MODEL for its `.metadata` and `.tensors`. Tensor data is mapped, not read."""
    from quantkit.format import open_gguf
    from quantkit.sources.resolve import resolve_model

    return open_gguf(resolve_model(model))


def dequantize(data: Any, type_name: str, backend: str = "auto", device: str = "auto") -> Any:
    """Decode uint8 [..., row_bytes] to float32 [..., columns]. Every backend gives the same values.

    Here and in `matmul`, arrays give an array and torch tensors a tensor. `auto` works where the data is.
    """
    from quantkit.format.mapping import reading_arrays
    from quantkit.kernels import dispatch

    with reading_arrays(data):
        return dispatch.dequantize(data, type_name, backend, device)


def quantize(values: ArrayLike, type_name: str, importance: ArrayLike | None = None) -> NDArray[np.uint8]:
    """Encode float32 [..., columns] as uint8 [..., row_bytes]. `importance` [columns] weighs the errors.

    Either may be a torch tensor, of any float type and on any device. The result is an array.
    """
    from quantkit import quantizer
    from quantkit.format.mapping import reading_arrays

    with reading_arrays(values, importance):
        return quantizer.quantize(values, type_name, importance)


def quantize_model(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    type: str | Sequence[str] | None = None,
    *,
    target_size: int | str | Sequence[int | str] | None = None,
    target_bpw: float | Sequence[float] | None = None,
    mix: str | os.PathLike[str] | None = None,
    save_mix: str | os.PathLike[str] | None = None,
    pure: bool = False,
    tensor_type: str | Sequence[str] | Mapping[str, str] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    effort: str | None = None,
    no_compensation: bool = False,
    chunks: int | None = None,
    chunk_size: int | None = None,
    context: int | None = None,
    cache_type_k: str | None = None,
    cache_type_v: str | None = None,
    gpu_layers: int | str | None = None,
    ram: int | str | None = None,
    vram: int | str | Sequence[int | str] | None = None,
    lora: Lora = None,
    shard_size: int | str | None = None,
    dry_run: bool = False,
    device: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
) -> list[Quantized]:
    """Do what `quantkit quantize` does with the options of these names, and give a record of each model.

    `type` is a recipe, by default Q4_K_M. It and the targets may be lists, for a model of each. Sizes are
    bytes or text such as "4GB", and `target_size` may be "auto". `calibration` is "auto", a text file, a chat
    log, or a list of those. `tensor_type` maps regular expressions to types. `context` is -c.
    """
    options = dict(locals())
    from quantkit.quantizing.job import Job
    from quantkit.quantizing.request import Request

    return Job(Request(**options)).run()


def matmul(x: Any, data: Any, type_name: str, backend: str = "auto", device: str = "auto") -> Any:
    """Give float32 `x @ w.T` for x [..., columns] and packed weights [rows, row_bytes], which stay packed."""
    from quantkit.format.mapping import reading_arrays
    from quantkit.kernels import dispatch

    with reading_arrays(x, data):
        return dispatch.matmul(x, data, type_name, backend, device)


def load(
    model: str | os.PathLike[str],
    device: str = "auto",
    backend: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    rope_scaling: str | None = None,
    rope_scale: float | None = None,
    yarn_orig_ctx: int | None = None,
    *,
    threads_batch: int | None = None,
    rope_freq_base: float | None = None,
    cache_type_k: str | None = None,
    cache_type_v: str | None = None,
    gpu_layers: int | str | None = None,
    cpu_moe: bool = False,
    n_cpu_moe: int | None = None,
    tensor_split: str | Sequence[float] | None = None,
    override_tensor: str | Sequence[str] | Mapping[str, str] | None = None,
    placement: str | os.PathLike[str] | None = None,
    op_offload: bool = True,
    moe_cache_mib: int | None = None,
    fit_target: int | str | Sequence[int] | None = None,
    pipeline: bool = False,
    rank_split: str | Sequence[float] | None = None,
    ctx_checkpoints: int | None = None,
    cache_ram: int | None = None,
    pooling: str = "auto",
    swa_full: bool = False,
    prompt_cache: str | os.PathLike[str] | None = None,
    cache_disk: int | None = None,
    mmproj: str | os.PathLike[str] | bool | None = None,
    image_max_tokens: int | None = None,
    lora: Lora = None,
    draft: str | os.PathLike[str] | None = None,
    spec_type: str | Sequence[str] | None = None,
) -> Model:
    """Load any form of MODEL for inference.

    `context` is in tokens: by default the trained one, as far as memory allows; 0 asks for all of
    it. `threads` defaults to the usable physical cores, and `threads_batch`, for prompts, to `threads`.
    The RoPE arguments override the file's.
    The KV cache's types are f16 (default), q8_0 or q4_0. Placement is automatic but for six arguments that
    mean what `quantkit run`'s -ngl, --cpu-moe, --n-cpu-moe, -ts, -ot and --placement do. `op_offload`,
    `moe_cache_mib` and `fit_target` are likewise its --op-offload, --moe-cache-mib and --fit-target.
    `lora` is a LoRA adapter's GGUF file or PEFT folder, or a list of such paths and (path, scale) pairs.
    `ctx_checkpoints` and `cache_ram` (MiB) limit the number and the memory of snapshots of state and windows.
    With `swa_full`, layers that see only a window keep their whole cache. `prompt_cache` is a folder in which
    prefixes are kept, up to `cache_disk` MiB.
    `mmproj` is the projector that lets the model see images: by default its own, if one is found; False for
    none. `image_max_tokens` sets how finely an image is read.
    `draft` is a small model that guesses tokens ahead, or the model's mtp- file. `spec_type` names what may
    guess: draft-mtp, draft-simple, ngram-simple or none. By default all that are at hand do, where it pays.
    `pooling` is mean, cls, last or rank for `embed` and `rerank`, or none to generate; auto is the file's.

    With `pipeline`, the processes that torchrun started share the layers, by memory or by `rank_split`. The
    call returns on rank 0 alone: the others work inside it until that one ends, and then exit.
    """
    from quantkit.opening import open_engine, open_pipeline
    from quantkit.runtime.generate.model import Model
    from quantkit.runtime.options.drafting import Drafting
    from quantkit.runtime.options.settings import Settings

    settings = Settings(
        device,
        backend,
        context,
        threads,
        rope_scaling,
        rope_scale,
        yarn_orig_ctx,
        rope_freq_base,
        cache_type_k,
        cache_type_v,
        gpu_layers,
        cpu_moe,
        n_cpu_moe,
        tensor_split,
        override_tensor,
        placement,
        rank_split,
        op_offload=op_offload,
        moe_cache_mib=moe_cache_mib,
        fit_target=fit_target,
        threads_batch=threads_batch,
        ctx_checkpoints=ctx_checkpoints,
        cache_ram=cache_ram,
        lora=lora,
        drafting=Drafting(draft, spec_type),
        pooling=pooling,
        swa_full=swa_full,
        prompt_cache=prompt_cache,
        cache_disk=cache_disk,
        mmproj=True if mmproj is None else mmproj,
        image_max_tokens=image_max_tokens,
    )
    engine = (open_pipeline if pipeline else open_engine)(model, settings)
    engine.load()
    return Model(engine)
