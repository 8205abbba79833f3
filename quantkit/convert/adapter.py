"""PEFT's adapter_config.json: which adapters can be merged exactly, and how strongly each part counts."""

import math
import os
from pathlib import Path

import regex

from quantkit.convert.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, file_names
from quantkit.convert.weights import adapter_file
from quantkit.errors import StorageError, UnsupportedError
from quantkit.models.mapping.settings import read_settings
from quantkit.runtime.options.adapters import ScaledAdapter

# The others, such as PiSSA and OLoRA, change the base's weights before training, and do not save them.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# PEFT turns its variants of LoRA on with such keys, and adds more with each release.
_VARIANT = regex.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication")
_HARMLESS = ("use_dora", "use_rslora", "runtime_config", "megatron_config", "velora_config")
_FOR_THE_START = ("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config")
_TABLES = (
    "model.embed_tokens",
    "model.word_embeddings",
    "model.embeddings",
    "model.language_model.embed_tokens",
    "lm_head",
)
_PATTERN_SECONDS = 1


class Adapter:
    """Reads no weights. A `module` is named as in the model that PEFT wrapped."""

    def __init__(self, folder: Path, strength: float = 1.0) -> None:
        """`strength` multiplies the low-rank terms. Tensors that were saved whole count in full."""
        self.path, self._strength = folder / ADAPTER_WEIGHTS, strength
        self._config = config = read_settings(folder / ADAPTER_CONFIG)
        if (kind := config.get("peft_type", str)).upper() != "LORA":
            raise self.unsupported(f"peft_type = {kind[:40]!r}")
        if (start := config.values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self.unsupported(f"init_lora_weights = {start!r:.40}")
        for key, value in config.values.items():
            if value and _VARIANT.fullmatch(key) and key not in (*_HARMLESS, *_FOR_THE_START):
                raise self.unsupported(key[:60])
        self.is_dora = config.get("use_dora", bool, False)
        self.has_biases = config.get("lora_bias", bool, False)
        self.keeps_tie = config.get("ensure_weight_tying", bool, False)
        self.parameters = self._names("target_parameters")

    @property
    def base(self) -> str:
        """The repository or path that it was trained on; perhaps empty."""
        return self._config.get("base_model_name_or_path", str, "")

    @property
    def unties(self) -> bool:
        """Whether it will make a tied embedding and head differ, judged without its tensors."""
        return not self.keeps_tie and any(self.replaces(name) or self._selects(name) for name in _TABLES)

    def weights_file(self) -> Path:
        folder = self.path.parent
        return folder / adapter_file(file_names(folder), str(folder))

    def replaces(self, module: str) -> bool:
        return module.endswith(self._names("modules_to_save"))

    def check_target(self, module: str) -> None:
        """PEFT would pass over the tensors of any other module, which is seldom what was meant."""
        is_listed = not isinstance(self._config.values.get("target_modules"), list) or self._selects(module)
        is_parameter = is_named(module, self.parameters) or is_named(f"{module}.weight", self.parameters)
        if not (is_listed or is_parameter or (self.keeps_tie and module.endswith(_TABLES))):
            raise self._config.damaged(
                f"{self.path.name} changes {module[:100]}, which is not a target in it"
            )

    def scale(self, module: str, rank: int) -> float:
        """`rank` is that of the module's tensors."""
        if is_named(f"{module}.weight", self.parameters):
            module += ".weight"
        if rank != (stated := self._number("rank_pattern", "r", module)):
            raise self._config.damaged(
                f"it gives {module[:100]} rank {stated:g}, but its tensors have {rank}"
            )
        alpha = self._number("alpha_pattern", "lora_alpha", module)
        alpha *= self._strength
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora", bool, False) else rank)

    def trained_tokens(self, module: str, count: int, vocabulary: int) -> list[int]:
        ids = self._config.values.get("trainable_token_indices")
        if isinstance(ids, dict):
            ids = next(
                (value for name, value in ids.items() if module.endswith(name)), next(iter(ids.values()), 0)
            )
        if not isinstance(ids, list) or len(ids) != count or any(type(i) is not int for i in ids):
            raise self._config.damaged(
                f"trainable_token_indices should list the {count:,} tokens that were saved"
            )
        if not all(0 <= token < vocabulary for token in ids):
            raise self._config.damaged(f"trainable_token_indices goes past the model's {vocabulary:,} tokens")
        return ids

    def unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"The adapter in {self.path.parent} uses {feature}, which quantkit cannot merge. Merge it "
            f"with PEFT's merge_and_unload, or take {ADAPTER_CONFIG} out of the folder for the base model."
        )

    def _selects(self, module: str) -> bool:
        if isinstance(pattern := self._config.values.get("target_modules"), str):
            return self._matches(pattern, module)
        return is_named(module, self._names("target_modules"))

    def _names(self, key: str) -> tuple[str, ...]:
        return tuple(map(str, self._config.get(key, list, [])))

    def _number(self, patterns_key: str, key: str, module: str) -> float:
        """The first pattern that matches the end of the name wins."""
        patterns = self._config.get(patterns_key, dict, {})
        found = (
            value for pattern, value in patterns.items() if self._matches(rf"(.*\.)?({pattern})", module)
        )
        value = next(found, self._config.values.get(key, 8))
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise self._config.damaged(
                f"the {key} of {module[:100]} should be a number, but is {value!r:.40}"
            )
        return float(value)

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            return bool(regex.fullmatch(pattern, module, timeout=_PATTERN_SECONDS))
        except (regex.error, TimeoutError, RecursionError) as error:
            raise self._config.damaged(
                f"the pattern {pattern[:100]!r} cannot be matched ({error})"
            ) from error


def is_named(name: str, endings: tuple[str, ...]) -> bool:
    return f".{name}".endswith(tuple(f".{ending}" for ending in endings))


def adapter_in(folder: Path) -> Adapter | None:
    return Adapter(folder) if os.path.lexists(folder / ADAPTER_CONFIG) else None


def peft_of(adapter: ScaledAdapter) -> Adapter | None:
    """None if it is a GGUF file, or a folder with one. Either of PEFT's files stands for their folder."""
    path = adapter.path
    folder = path.parent if path.name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) else path
    if os.path.lexists(folder / ADAPTER_CONFIG):
        return Adapter(folder, adapter.scale)
    names = file_names(folder) if folder.is_dir() else [path.name]
    if not any(name.lower().endswith(".gguf") for name in names) and (
        folder.is_dir() or path.suffix.lower() == ".safetensors"
    ):
        raise StorageError(
            f"{path} is not an adapter. Give a GGUF file, or a folder with PEFT's {ADAPTER_CONFIG} and "
            f"{ADAPTER_WEIGHTS}."
        )
    return None
