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
MODULES = "modules.json"  # this and the next two are sentence-transformers'
SENTENCE_CONFIG = "sentence_bert_config.json"
SENTENCE_OPTIONS = "config_sentence_transformers.json"
QUANT_CONFIG = "hf_quant_config.json"  # only ever a reason to refuse
HADAMARD_MANIFEST = "hadamard_packing.json"  # so is this
CARD, MAX_CARD_BYTES = "README.md", 4 << 20
"""It is none of SMALL_FILES, since a change to it should not cost a conversion."""
PROCESSOR_FILES = PREPROCESSOR_CONFIG, PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
"""Only a projector is made from these."""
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
    MODULES,
    SENTENCE_CONFIG,
    SENTENCE_OPTIONS,
    HADAMARD_MANIFEST,
)
_MODULE_FOLDER = re.compile(r"[0-9]+_\w+")


def file_names(folder: Path) -> list[str]:
    """Those of named templates and of modules come with their folder's, as on the hub."""
    try:
        names = os.listdir(folder)
        for inner in [name for name in names if name == NAMED_TEMPLATES or _MODULE_FOLDER.fullmatch(name)]:
            if (folder / inner).is_dir() and (inner == NAMED_TEMPLATES or MODULES in names):
                names += [f"{inner}/{name}" for name in os.listdir(folder / inner)]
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


def is_module_config(name: str) -> bool:
    return bool(re.fullmatch(rf"{_MODULE_FOLDER.pattern}/config\.json", name))


def is_small_file(name: str) -> bool:
    return name in SMALL_FILES or is_named_template(name) or is_module_config(name)


def is_checkpoint_file(name: str) -> bool:
    return is_small_file(name) or name.lower().endswith(".safetensors")
