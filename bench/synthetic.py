"""A random Q4_K_M llama with the shape of TinyLlama 1.1B.

SmolLM2's rows are no multiple of 256, so most of its "Q4_K_M" is other types. This model's are, and at
670 MB it does not fit in a processor's cache.
"""

from pathlib import Path

import click
import gguf

from bench.common import MODEL_FOLDER
from quantkit.files import atomic_path
from tests.tiny_models import write_llama

LAYERS = 22
SYNTHETIC = MODEL_FOLDER / "synthetic-1.1B-Q4_K_M.gguf"


def q4_k_m_types(layers: int) -> dict[str, str]:
    """llama-quantize spends more bits on the first and last eighth of the layers, and every third between."""
    first, last = layers // 8, 7 * layers // 8
    favoured = [*range(first), *range(first + 2, last, 3), *range(last, layers)]
    six_bits = [f"blk.{layer}.{name}.weight" for layer in favoured for name in ("attn_v", "ffn_down")]
    return dict.fromkeys(["output.weight", *six_bits], "Q6_K") | {"*": "Q4_K"}


def write_synthetic(path: Path) -> None:
    with atomic_path(path) as partial:
        write_llama(
            partial,
            layers=LAYERS,
            width=2048,
            ffn=5632,
            heads=32,
            kv_heads=4,
            key_length=None,
            rope_base=10000,
            vocab=32000,
            context_length=4096,
            types=q4_k_m_types(LAYERS),
            metadata={
                "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_K_M),
                "general.quantization_version": gguf.GGML_QUANT_VERSION,
            },
        )


@click.command()
@click.option("-o", "--output", type=click.Path(path_type=Path), default=SYNTHETIC)
def main(output: Path) -> None:
    """Write the synthetic model and print its path."""
    output.parent.mkdir(parents=True, exist_ok=True)
    write_synthetic(output)
    click.echo(output)


if __name__ == "__main__":
    main()
