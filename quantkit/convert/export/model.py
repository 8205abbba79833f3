"""What transformers must be told of a file, for `quantkit.torch` and for a checkpoint alike."""

from collections.abc import Container
from typing import Any

from quantkit.format import GGUFFile
from quantkit.graph.derived import source_of
from quantkit.graph.hadamard import is_rotated
from quantkit.models import architectures, part_of
from quantkit.models.decoder import Decoder
from quantkit.models.mapping.torch_model import TorchModel, unsupported
from quantkit.runtime.engine import Engine
from quantkit.runtime.generate.sampling import Sampling
from quantkit.runtime.options.settings import Settings
from quantkit.text.tokenizer import Tokenizer


def described_model(file: GGUFFile) -> tuple[Engine, Decoder, TorchModel]:
    engine = Engine(file, Settings(device="cpu"))  # which checks every tensor
    if engine.pooling:
        raise unsupported(file, "no logits, only vectors or scores")
    decoder = engine.architecture
    assert isinstance(decoder, Decoder)
    if file.architecture not in architectures("torch_config"):
        raise unsupported(file, f"the architecture {file.architecture}")
    if is_rotated(file):
        raise unsupported(file, "rotated weights (prism.hadamard.version)")
    described = part_of(file.architecture, "torch_config").describe(file, decoder)
    placed = tuple(f".{fill.tensors}" for fill in described.layer.values())
    if scale := next((n for n in file.tensors if n.endswith(".scale") and not n.endswith(placed)), None):
        raise unsupported(file, f"scales beside its matrices ({scale})")
    return engine, decoder, described


def refuse_left_over(engine: Engine, placed: Container[str]) -> None:
    """Every tensor that the engine computes with must have found a place."""
    running = {source_of(name) for node in engine.recording.nodes for name in node.weights}
    if left := sorted(name for name in running if name not in placed):
        raise unsupported(engine.file, f"the tensor {left[0]}")


def generation_settings(file: GGUFFile, tokenizer: Tokenizer) -> dict[str, Any]:
    """Only what the file states: the other defaults stay those of transformers."""
    sampling = Sampling.of_file(file)
    settings: dict[str, Any] = {
        "eos_token_id": sorted(tokenizer.stop_ids) or None,
        "pad_token_id": tokenizer.vocabulary.roles.get("padding", tokenizer.eos_id),
        "suppress_tokens": list(sampling.suppressed) or None,
    }
    if "general.sampling.penalty_repeat" in file.metadata:
        settings["repetition_penalty"] = sampling.repeat_penalty
    for key, name in {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}.items():
        if f"general.sampling.{key}" in file.metadata and sampling.temperature > 0:
            settings |= {"do_sample": True, name: getattr(sampling, name)}
    return settings
