"""The models in Ollama's store, which is only ever read."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantkit.errors import UnsupportedError

_LAYER = "application/vnd.ollama.image."
_PREFIXES = {
    "registry.ollama.ai/library/": "",
    "registry.ollama.ai/": "ollama.com/",  # a bare owner/name is a repository of the Hugging Face hub
    "hf.co/": "",
    "huggingface.co/": "",
}


class OllamaModel(NamedTuple):
    name: str
    layers: dict[str, Path]
    """By kind: model, projector, adapter, system and so on."""

    def weights(self) -> Path:
        if "adapter" in self.layers:
            raise UnsupportedError(
                f"Ollama's {self.name} has an adapter. Give {self.layers['model']} as the model, "
                f"and --lora {self.layers['adapter']}."
            )
        return self.layers["model"]

    def announce(self) -> None:
        unread = {"system": "system prompt", "params": "parameters", "messages": "messages"}
        kinds = ", ".join(words for kind, words in unread.items() if kind in self.layers)
        note = f", without its Modelfile's {kinds}" if kinds else ""
        logging.getLogger("quantkit").info(f"Using {self.name} from Ollama's store{note}")


def ollama_models() -> Iterator[OllamaModel]:
    chosen = os.environ.get("OLLAMA_MODELS")
    for folder in [chosen] if chosen else ["~/.ollama/models", "/usr/share/ollama/.ollama/models"]:
        store = Path(os.path.expanduser(folder))
        with suppress(OSError):
            for manifest in sorted(store.glob("manifests/*/*/*/*")):
                if model := _read(store, manifest):
                    yield model


def ollama_model(name: str) -> OllamaModel | None:
    wanted = name.lower().removesuffix(":latest")
    return next((model for model in ollama_models() if model.name.lower() == wanted), None)


def model_of_blob(blob: Path) -> OllamaModel | None:
    if not blob.name.startswith("sha256-"):
        return None
    return next((model for model in ollama_models() if model.layers["model"] == blob), None)


def _read(store: Path, manifest: Path) -> OllamaModel | None:
    """None for a model that runs in Ollama's cloud, or that is damaged or no GGUF."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        layers = {
            layer["mediaType"].removeprefix(_LAYER): store / "blobs" / layer["digest"].replace(":", "-")
            for layer in reversed(json.loads(manifest.read_bytes())["layers"])
            if re.fullmatch("sha256[:-][0-9a-f]{64}", layer["digest"])
        }
        name = f"{'/'.join(manifest.parts[-4:-1])}:{manifest.name}".removesuffix(":latest")
        prefix = next(filter(name.startswith, _PREFIXES), "")
        if layers["model"].is_file():
            return OllamaModel(_PREFIXES.get(prefix, "") + name.removeprefix(prefix), layers)
    return None
