"""Random llamas with the shapes of real ones, and the tensor types that a recipe gives those."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import click
import gguf

from bench.common import MODEL_FOLDER
from quantkit.format import GGUFFile, Tensor, TensorSource, open_gguf, write_gguf
from quantkit.quantizer.recipes import RECIPES, recipe_named
from quantkit.quantizer.selection import Selection
from tests.tiny_models import write_llama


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


LLAMA_2_7B = Llama("7B", "Q4_0", 32, width=4096, ffn=11008, heads=32, kv_heads=32)
TOY = Llama("toy", "Q4_0", 2, width=64, ffn=96, heads=2, kv_heads=2, vocab=300)


def write_synthetic(path: Path, llama: Llama) -> None:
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
    with open_gguf(_write_random(scratch, narrow, {"*": "F16"})) as file:
        choices = Selection(recipe_named(llama.recipe)).choose(file)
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
        metadata={
            "general.file_type": recipe_named(llama.recipe).file_type,
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        },
    )


def _copy(tensor: Tensor, prefix: str) -> TensorSource:
    name = tensor.name.replace("blk.0.", prefix)
    return TensorSource(name, tensor.ggml_type, tensor.shape, lambda: [tensor.data])


@click.command(context_settings={"show_default": True})
@click.option("--type", "recipe", type=click.Choice(list(RECIPES), case_sensitive=False), default="Q4_0")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path))
def main(recipe: str, output: Path | None) -> None:
    """Write a model shaped like Llama 2 7B, and print its path."""
    llama = replace(LLAMA_2_7B, recipe=recipe)
    output = output or MODEL_FOLDER / llama.file_name
    output.parent.mkdir(parents=True, exist_ok=True)
    write_synthetic(output, llama)
    click.echo(output)


if __name__ == "__main__":
    main()
