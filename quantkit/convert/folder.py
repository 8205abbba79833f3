"""The files of a checkpoint folder. Imports nothing heavy, since a cached model's start-up passes here."""

import os
import re
from pathlib import Path

from quantkit.errors import StorageError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
TEMPLATE_JSON = "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
INDEX = "model.safetensors.index.json"
QUANT_CONFIG = "hf_quant_config.json"  # only ever a reason to refuse
# All that a conversion is made from, other than weights. A cached one is named after these files.
SMALL_FILES = (
    CONFIG,
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_JSON,
    INDEX,
)


def file_names(folder: Path) -> list[str]:
    """Those of named templates come with their folder's, as on the hub."""
    try:
        names = os.listdir(folder)
        if NAMED_TEMPLATES in names and (folder / NAMED_TEMPLATES).is_dir():
            names += [f"{NAMED_TEMPLATES}/{name}" for name in os.listdir(folder / NAMED_TEMPLATES)]
        return sorted(names)
    except OSError as error:
        raise StorageError(f"Cannot list {folder}: {error.strerror or error}. Check the path.") from error


def is_checkpoint(folder: Path) -> bool:
    """A GGUF beside a whole checkpoint does not count, nor does a config.json beside a GGUF."""
    names = file_names(folder)
    suffixes = {Path(name).suffix.lower() for name in names}
    evidence = (CONFIG in names, ".safetensors" in suffixes)
    return all(evidence) if ".gguf" in suffixes else any(evidence)


def is_named_template(name: str) -> bool:
    return bool(re.fullmatch(rf"{NAMED_TEMPLATES}/[^./][^/]*\.jinja", name))


def is_checkpoint_file(name: str) -> bool:
    return name in SMALL_FILES or is_named_template(name) or name.lower().endswith(".safetensors")
