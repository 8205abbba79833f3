"""Random models with the shapes of real ones, and the tensor types that a recipe gives those."""

import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np
from numpy.typing import NDArray

from bench.common import COUNT, MODEL_FOLDER
from bench.windowed_shapes import A4B_MODEL, E2B_MODEL, GPT_OSS_MODEL, a4b_layers, e2b_layers
from quantkit import quantize
from quantkit.format import GGUFFile, Tensor, TensorSource, open_gguf, write_gguf
from quantkit.quantizer.recipes import RECIPES, recipe_named
from quantkit.quantizer.selection import Selection
from quantkit.reference.types import GGMLType
from tests.tiny_models import CASES, YARN, Tiny, write_llama


@dataclass(frozen=True)
class Llama:
    size: str
    recipe: str
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int = 32000

    @property
    def file_name(self) -> str:
        return f"synthetic-{self.size}-{self.recipe}.gguf"

    def with_layers(self, layers: int) -> "Llama":
        return replace(self, size=f"{self.size}-{layers}-layers", layers=layers)


LLAMA_2_7B = Llama("7B", "Q4_0", 32, width=4096, ffn=11008, heads=32, kv_heads=32)
LLAMA_3_8B = Llama("8B", "Q4_K_M", 32, width=4096, ffn=14336, heads=32, kv_heads=8, vocab=128256)
LLAMAS = {"Llama-2-7B": LLAMA_2_7B, "Llama-3-8B": LLAMA_3_8B}
TOY = Llama("toy", "Q4_0", 2, width=64, ffn=96, heads=2, kv_heads=2, vocab=300)


@dataclass(frozen=True)
class Shaped:
    """Some layers of a real model."""

    name: str
    recipe: str
    model: Tiny
    tied_output: bool
    vocab: int = 248320
    listed: Callable[[int], dict[str, Any]] = lambda layers: {}
    """The keys that depend on the count of layers."""

    @property
    def file_name(self) -> str:
        return f"synthetic-{self.name}-{self.model.keys['block_count']}-layers-{self.recipe}.gguf"

    def with_layers(self, layers: int) -> "Shaped":
        return replace(self, model=self.model.but({"block_count": layers, **self.listed(layers)}))

    def narrow(self) -> "Shaped":
        """Small, but a recipe gives it the same types."""
        own = self.model.keys
        keys: dict[str, Any] = {key: min(size, own[key]) for key, size in _NARROW.items() if own.get(key)}
        keys |= {key: (int(np.min(own[key])) - 1) % 256 + 1 for key in _ROW_LENGTHS if own.get(key)}
        return replace(self, model=self.model.but(keys), vocab=TOY.vocab)

    def write(self, path: Path, types: dict[str, str]) -> Path:
        tensors = {"output.weight": None} if self.tied_output else {}
        metadata = _recipe_keys(self.recipe)
        return self.model.write(path, vocab=self.vocab, types=types, metadata=metadata, tensors=tensors)


_QWEN35 = {
    **dict.fromkeys(YARN),
    "context_length": 262144,
    "full_attention_interval": 4,
    "attention.head_count": 16,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
_DENSE = {
    "block_count": 8,
    "embedding_length": 2560,
    "feed_forward_length": 9216,
    "attention.head_count_kv": 4,
}
_MIXTURE = {
    "block_count": 4,
    "embedding_length": 2048,
    "attention.head_count_kv": 2,
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
}
_SAMPLE_BLOCKS = 4096
_ROW_LENGTHS = ("embedding_length", "feed_forward_length", "expert_feed_forward_length")
_NARROW = {
    "expert_count": 9,  # recipes have rules for exactly 8
    "attention.key_length": 64,
    "attention.value_length": 64,
    "rope.dimension_count": 64,
    "ssm.state_size": 8,
    "ssm.inner_size": 256,
}
QWEN35_4B = Shaped("Qwen3.5-4B", "Q4_K_M", CASES["qwen35"].but(_QWEN35 | _DENSE), tied_output=True)
"""With 8 of its 32 layers."""
QWEN35_35B = Shaped(
    "Qwen3.5-35B-A3B", "Q4_K_M", CASES["qwen35moe"].but(_QWEN35 | _MIXTURE), tied_output=False
)
"""With 4 of its 40."""
HYBRIDS = {shaped.name: shaped for shaped in (QWEN35_4B, QWEN35_35B)}

WINDOWED = {
    shaped.name: shaped
    for shaped in (
        Shaped("Gemma-4-E2B", "Q4_K_M", E2B_MODEL, True, 262144, e2b_layers).with_layers(10),
        Shaped("Gemma-4-26B-A4B", "Q4_K_M", A4B_MODEL, True, 262144, a4b_layers).with_layers(6),
        Shaped("gpt-oss-20b", "MXFP4_MOE", GPT_OSS_MODEL, False, 201088).with_layers(4),
    )
}
"""The real ones have 35, 30 and 24 layers."""


def write_synthetic(path: Path, model: Llama | Shaped) -> None:
    if isinstance(model, Llama):
        _write_llama(path, model)
    else:
        _write_shaped(path, model)


def _write_shaped(path: Path, shaped: Shaped) -> None:
    with tempfile.TemporaryDirectory() as folder:
        types = _chosen(shaped.narrow().write(Path(folder, "narrow.gguf"), {"*": "F16"}), shaped.recipe)
        types = {"output.weight": types["token_embd.weight"]} | types  # a tied model's is drawn, and dropped
        types["per_layer_model_proj.weight"] = "F16"  # which recipes leave as it is
        with open_gguf(shaped.write(Path(folder, "wide.gguf"), types)) as file:
            write_gguf(path, file.typed_metadata(), map(_redrawn, file.tensors.values()))


def _redrawn(tensor: Tensor) -> TensorSource:
    """A quantized matrix gets its blocks from a sample of encoded normal values.

    In blocks of random bits a shared offset outweighs the codes. Such matrices have so low a rank that
    every token goes to the same twenty experts.
    """
    name, ggml_type = tensor.name, tensor.ggml_type

    def chunks() -> list[NDArray[np.uint8]]:
        if not ggml_type.is_quantized:
            return [tensor.data]
        sample = _sample(ggml_type, 1.0 if name == "token_embd.weight" else tensor.shape[-1] ** -0.5)
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        return [sample[rng.integers(len(sample), size=tensor.size // ggml_type.block_size)]]

    return TensorSource(name, ggml_type, tensor.shape, chunks)


@cache
def _sample(ggml_type: GGMLType, deviation: float) -> NDArray[np.uint8]:
    values = np.random.default_rng(0).normal(0, deviation, (_SAMPLE_BLOCKS, ggml_type.block_size))
    return quantize(values.astype(np.float32), ggml_type.name, np.ones(ggml_type.block_size, np.float32))


def _write_llama(path: Path, llama: Llama) -> None:
    """Layers of the same types are drawn once and repeated, which is many times faster."""
    with tempfile.TemporaryDirectory() as folder:
        types, sources = _types(llama, Path(folder, "narrow.gguf")), []
        drawn: dict[tuple[tuple[str, str], ...], GGUFFile] = {}
        for layer in range(llama.layers):
            prefix = f"blk.{layer}."
            own = tuple((n.replace(prefix, "blk.0."), t) for n, t in types.items() if n.startswith(prefix))
            if own not in drawn:
                one = replace(llama, layers=1, vocab=TOY.vocab if drawn else llama.vocab)
                drawn[own] = open_gguf(_write_random(Path(folder, prefix + "gguf"), one, types | dict(own)))
            tensors = drawn[own].tensors.values()
            sources += [_copy(each, prefix) for each in tensors if layer == 0 or each.name.startswith("blk.")]
        metadata = next(iter(drawn.values())).typed_metadata()
        metadata["llama.block_count"].value = llama.layers
        write_gguf(path, metadata, sources)
        for file in drawn.values():
            file.close()


def _types(llama: Llama, scratch: Path) -> dict[str, str]:
    """A narrow model whose rows divide as the real one's do gets the same types."""
    width, ffn = (size % 256 or 256 for size in (llama.width, llama.ffn))
    narrow = replace(llama, width=width, ffn=ffn, vocab=TOY.vocab)
    return _chosen(_write_random(scratch, narrow, {"*": "F16"}), llama.recipe)


def _chosen(source: Path, recipe: str) -> dict[str, str]:
    with open_gguf(source) as file:
        choices = Selection(recipe_named(recipe)).choose(file)
        return {choice.tensor.name: choice.ggml_type.name for choice in choices if choice.is_matrix}


def _write_random(path: Path, llama: Llama, types: dict[str, str]) -> Path:
    return write_llama(
        path,
        layers=llama.layers,
        width=llama.width,
        ffn=llama.ffn,
        heads=llama.heads,
        kv_heads=llama.kv_heads,
        key_length=None,
        rope_base=10000,
        vocab=llama.vocab,
        context_length=8192,
        types=types,
        metadata=_recipe_keys(llama.recipe),
    )


def _recipe_keys(recipe: str) -> dict[str, int | None]:
    return {
        "general.file_type": recipe_named(recipe).file_type,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _copy(tensor: Tensor, prefix: str) -> TensorSource:
    name = tensor.name.replace("blk.0.", prefix)
    return TensorSource(name, tensor.ggml_type, tensor.shape, lambda: [tensor.data])


@click.command(context_settings={"show_default": True})
@click.option("--shape", type=click.Choice([*LLAMAS, *HYBRIDS, *WINDOWED]), default="Llama-2-7B")
@click.option("--layers", type=COUNT, help="By default all of the llama's, and a few of the others'.")
@click.option("--type", "recipe", type=click.Choice(list(RECIPES), case_sensitive=False), default="Q4_0")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path))
def main(shape: str, layers: int | None, recipe: str, output: Path | None) -> None:
    """Write a model with random weights, and print its path."""
    model: Llama | Shaped = replace((HYBRIDS | WINDOWED).get(shape) or LLAMAS[shape], recipe=recipe)
    if layers:
        model = model.with_layers(layers)
    output = output or MODEL_FOLDER / model.file_name
    output.parent.mkdir(parents=True, exist_ok=True)
    write_synthetic(output, model)
    click.echo(output)


if __name__ == "__main__":
    main()
