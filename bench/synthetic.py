"""Random llamas with the shapes of real ones.

SmolLM2's rows are no multiple of 256, so most of its "Q4_K_M" is other types. The rows of the model shaped
like TinyLlama 1.1B are, and at 670 MB it does not fit in a processor's cache. The 7B one is for GPUs.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import click
import gguf

from bench.common import MODEL_FOLDER
from quantkit.files import atomic_path
from quantkit.format import Tensor, TensorSource, open_gguf, write_gguf
from tests.tiny_models import write_llama

LAYERS = 22


@dataclass(frozen=True)
class Llama:
    size: str
    recipe: str
    """Q4_0 or Q4_K_M."""
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    vocab: int = 32000

    @property
    def file_name(self) -> str:
        return f"synthetic-{self.size}-{self.recipe}.gguf"


TINYLLAMA = Llama("1.1B", "Q4_K_M", LAYERS, width=2048, ffn=5632, heads=32, kv_heads=4)
LLAMA_2_7B = Llama("7B", "Q4_0", 32, width=4096, ffn=11008, heads=32, kv_heads=32)
TOY = Llama("toy", "Q4_0", 2, width=64, ffn=96, heads=2, kv_heads=2, vocab=300)
SYNTHETIC = MODEL_FOLDER / TINYLLAMA.file_name


def q4_k_m_types(layers: int) -> dict[str, str]:
    """llama-quantize spends more bits on the first and last eighth of the layers, and every third between."""
    first, last = layers // 8, 7 * layers // 8
    favoured = [*range(first), *range(first + 2, last, 3), *range(last, layers)]
    six_bits = [f"blk.{layer}.{name}.weight" for layer in favoured for name in ("attn_v", "ffn_down")]
    return dict.fromkeys(["output.weight", *six_bits], "Q6_K") | {"*": "Q4_K"}


def write_synthetic(path: Path, llama: Llama = TINYLLAMA) -> None:
    if llama.recipe == "Q4_K_M":
        with atomic_path(path) as partial:
            _write_random(partial, llama, q4_k_m_types(llama.layers))
        return
    # All layers have the same types, so one is drawn and repeated, which is many times faster.
    types = {"output.weight": "Q6_K" if llama.width % 256 == 0 else "Q8_0", "*": llama.recipe}
    with tempfile.TemporaryDirectory() as folder:
        _write_random(Path(folder, "layer.gguf"), replace(llama, layers=1), types)
        _repeat_layer(Path(folder, "layer.gguf"), path, llama.layers)


def _write_random(path: Path, llama: Llama, types: dict[str, str]) -> None:
    write_llama(
        path,
        layers=llama.layers,
        width=llama.width,
        ffn=llama.ffn,
        heads=llama.heads,
        kv_heads=llama.kv_heads,
        key_length=None,
        rope_base=10000,
        vocab=llama.vocab,
        context_length=4096,
        types=types,
        metadata={
            "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{llama.recipe}"]),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        },
    )


def _repeat_layer(source: Path, target: Path, layers: int) -> None:
    def copy_of(tensor: Tensor, layer: int) -> TensorSource:
        name = tensor.name.replace("blk.0.", f"blk.{layer}.")
        return TensorSource(name, tensor.ggml_type, tensor.shape, lambda: [tensor.data])

    with open_gguf(source) as file:
        metadata = file.typed_metadata()
        metadata["llama.block_count"].value = layers
        copies = [
            copy_of(tensor, layer)
            for layer in range(layers)
            for tensor in file.tensors.values()
            if layer == 0 or tensor.name.startswith("blk.")
        ]
        write_gguf(target, metadata, copies)


_BY_SIZE = {llama.size: llama for llama in (TINYLLAMA, LLAMA_2_7B)}


@click.command()
@click.option(
    "--size", type=click.Choice(list(_BY_SIZE), case_sensitive=False), default="1.1B", show_default=True
)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path))
def main(size: str, output: Path | None) -> None:
    """Write a synthetic model, 1.1B in Q4_K_M or 7B in Q4_0, and print its path."""
    output = output or MODEL_FOLDER / _BY_SIZE[size].file_name
    output.parent.mkdir(parents=True, exist_ok=True)
    write_synthetic(output, _BY_SIZE[size])
    click.echo(output)


if __name__ == "__main__":
    main()
