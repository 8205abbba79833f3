"""The models that the scripts measure by default, each made on first use."""

from pathlib import Path

import click

from bench.common import MODEL_FOLDER, QUANTKIT, output_of
from bench.synthetic import SYNTHETIC, write_synthetic
from quantkit.files import atomic_path
from tests.llama_cpp import find_llama_cpp


def smollm(recipe: str) -> Path:
    path = MODEL_FOLDER / f"SmolLM2-135M-{recipe}.gguf"
    if not _must_make(path):
        return path
    if recipe in ("F16", "Q8_0", "Q4_0"):
        output_of(*QUANTKIT, "convert", "HuggingFaceTB/SmolLM2-135M-Instruct", "-o", path, "--type", recipe)
    else:
        with atomic_path(path) as partial:
            find_llama_cpp().quantize(smollm("F16"), partial, recipe)
    return path


def standard_models() -> list[Path]:
    if _must_make(SYNTHETIC):
        write_synthetic(SYNTHETIC)
    return [*map(smollm, ("Q8_0", "Q4_0", "Q4_K_M")), SYNTHETIC]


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
