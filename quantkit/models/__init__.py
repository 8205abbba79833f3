"""One folder for each architecture, named as GGUF files name it. Each file is imported when it is needed.

graph.py          `GRAPH`: the forward pass, written against `graph.Ops` and knowing no backend
checkpoint.py     `FAMILIES`: the checkpoints that convert to it, and where they have each tensor
torch_config.py   `describe`: the transformers model that `quantkit.torch` and `dequant` fill, if there is one
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph import Ops
from quantkit.graph.recording import Architecture
from quantkit.models.config import Config
from quantkit.models.keys import refuse_other_kinds, refuse_unread
from quantkit.models.ollama import refuse_ollamas_layouts

# A package's name can have no hyphen, so these have an underscore there.
_HYPHENATED = (
    "gemma-embedding",
    "glm-dsa",
    "glm5-next",
    "gpt-oss",
    "muse-glimmer",
    "nomic-bert",
    "nomic-bert-moe",
)


def architectures(part: str = "graph") -> list[str]:
    """The names of those that have this file."""
    names = {name.replace("-", "_"): name for name in _HYPHENATED}
    folders = (path.parent.name for path in Path(__file__).parent.glob(f"*/{part}.py"))
    return sorted(names.get(folder, folder) for folder in folders)


def part_of(architecture: str, part: str) -> ModuleType:
    """`architecture` is one of `architectures(part)`."""
    return import_module(f"{__name__}.{architecture.replace('-', '_')}.{part}")


def _built(build: Callable[[Config, Ops], Architecture], config: Config, ops: Ops) -> Architecture:
    architecture = build(config, ops)
    refuse_unread(config)
    return architecture


def architecture_of(file: GGUFFile) -> Callable[[Config, Ops], Architecture]:
    """What builds the file's model, and refuses it if a key that matters was left unread."""
    refuse_other_kinds(file)
    refuse_ollamas_layouts(file)
    if file.architecture in architectures():
        return partial(_built, part_of(file.architecture, "graph").GRAPH)
    if "tokenizer.ggml.model" not in file.metadata and "token_embd.weight" not in file.tensors:
        raise UnsupportedError(
            f"{file.path} is not a language model: it has no tokenizer or token embedding (its architecture "
            f"is {file.architecture or 'not stated'}). Read it with `quantkit inspect` or `quantkit dequant`."
        )
    raise UnsupportedError(
        f"{file.path} has the architecture {file.architecture or '(none stated)'}, which quantkit cannot "
        f"run. Use a model of architecture {', '.join(architectures())}."
    )
