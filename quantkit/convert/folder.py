"""The files of a checkpoint folder. Imports nothing heavy, since a cached model's start-up passes here."""

import os
from pathlib import Path

from quantkit.errors import StorageError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
INDEX = "model.safetensors.index.json"
QUANT_CONFIG = "hf_quant_config.json"  # only ever a reason to refuse
# All that a conversion is made from, other than weights. A cached one is named after these files.
SMALL_FILES = (
    CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_JSON,
    INDEX,
)


def file_names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError as error:
        raise StorageError(f"Cannot list {folder}: {error.strerror or error}. Check the path.") from error


def is_checkpoint(folder: Path) -> bool:
    """A GGUF beside a whole checkpoint does not count, nor does a config.json beside a GGUF."""
    names = file_names(folder)
    suffixes = {Path(name).suffix.lower() for name in names}
    evidence = (CONFIG in names, ".safetensors" in suffixes)
    return all(evidence) if ".gguf" in suffixes else any(evidence)


def is_checkpoint_file(name: str) -> bool:
    return name in SMALL_FILES or name.lower().endswith(".safetensors")
