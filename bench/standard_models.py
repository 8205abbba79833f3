"""The models that the scripts measure by default, each made on first use."""

import tempfile
from dataclasses import replace
from pathlib import Path

import click

from bench.common import MODEL_FOLDER, QUANTKIT, output_of
from bench.synthetic import HYBRIDS, LLAMA_2_7B, LLAMA_3_8B, WINDOWED, Llama, Shaped, write_synthetic
from quantkit.files import atomic_path
from tests.llama_cpp import find_llama_cpp

_REPOSITORIES = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "granite-3.1-1b-a400m": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def _converted(name: str, recipe: str) -> Path:
    path = MODEL_FOLDER / f"{name}-{recipe}.gguf"
    if not _must_make(path):
        return path
    if recipe in ("F16", "Q8_0", "Q4_0"):
        output_of(*QUANTKIT, "convert", _REPOSITORIES[name], "-o", path, "--type", recipe)
    elif recipe.startswith("IQ"):  # for timing only, so any text will do: the manual
        pages = sorted((MODEL_FOLDER.parent.parent / "docs").glob("*.md"))
        with tempfile.TemporaryDirectory() as folder:
            (text := Path(folder, "manual.txt")).write_bytes(b"".join(page.read_bytes() for page in pages))
            options = ["--type", recipe, "--calibration", text, "--chunks", 8, "--no-compensation"]
            output_of(*QUANTKIT, "quantize", _converted(name, "F16"), "-o", path, *options)
    else:
        with atomic_path(path) as partial:
            find_llama_cpp().quantize(_converted(name, "F16"), partial, recipe)
    return path


def smollm(recipe: str, size: str = "135M") -> Path:
    return _converted(f"SmolLM2-{size}", recipe)


def granite(recipe: str) -> Path:
    """A mixture of 32 experts, of which each token uses 8."""
    return _converted("granite-3.1-1b-a400m", recipe)


def granite_models() -> list[Path]:
    return [granite(recipe) for recipe in ("Q8_0", "Q4_K_M")]


def synthetic(recipe: str, shape: Llama | Shaped = LLAMA_2_7B) -> Path:
    model = replace(shape, recipe=recipe)
    if _must_make(path := MODEL_FOLDER / model.file_name):
        write_synthetic(path, model)
    return path


def everyday_models() -> list[Path]:
    """A quarter of Llama-3-8B's layers and vocabulary, so that the head keeps its share; and granite."""
    quarter = replace(LLAMA_3_8B.with_layers(8), vocab=LLAMA_3_8B.vocab // 4)
    dense = [synthetic(recipe, quarter) for recipe in ("Q4_K_M", "IQ4_XS", "IQ2_M", "IQ3_M")]
    return [*dense, granite("Q4_K_M")]


def hybrid_models() -> list[Path]:
    return [synthetic("Q4_K_M", shape) for shape in HYBRIDS.values()]


def windowed_models() -> list[Path]:
    return [synthetic(shape.recipe, shape) for shape in WINDOWED.values()]


def standard_models() -> list[Path]:
    """SmolLM2's rows suit no IQ type but IQ4_NL."""
    recipes = ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS", "IQ2_M")
    return [*map(smollm, recipes[:3]), *map(granite, recipes), *map(synthetic, recipes), *hybrid_models()]


def _must_make(path: Path) -> bool:
    if path.exists():
        return False
    click.echo(f"Making {path}", err=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    return True


@click.command()
def main() -> None:
    """Make the models that are missing, and print every path."""
    for path in standard_models():
        click.echo(path)


if __name__ == "__main__":
    main()
