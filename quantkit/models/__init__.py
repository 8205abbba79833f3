"""One file per architecture, written against `runtime.graph.Ops` and knowing no backend."""

from collections.abc import Callable
from functools import partial

from quantkit.errors import UnsupportedError
from quantkit.format import GGUFFile
from quantkit.graph import Ops
from quantkit.graph.recording import Architecture
from quantkit.models.bailingmoe2 import BailingMoe2
from quantkit.models.config import Config
from quantkit.models.deepseek2 import DeepSeek2
from quantkit.models.gemma3 import Gemma3
from quantkit.models.granitemoe import GraniteMoe
from quantkit.models.keys import refuse_other_kinds, refuse_unread
from quantkit.models.llama import Llama
from quantkit.models.qwen2 import Qwen2
from quantkit.models.qwen3 import Qwen3
from quantkit.models.qwen3moe import Qwen3Moe

_ARCHITECTURES: dict[str, Callable[[Config, Ops], Architecture]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "gemma3": Gemma3,
    "granitemoe": GraniteMoe,
    "bailingmoe2": BailingMoe2,
    "deepseek2": DeepSeek2,
}


def _built(build: Callable[[Config, Ops], Architecture], config: Config, ops: Ops) -> Architecture:
    architecture = build(config, ops)
    refuse_unread(config)
    return architecture


def architecture_of(file: GGUFFile) -> Callable[[Config, Ops], Architecture]:
    """What builds the file's model, and refuses it if a key that matters was left unread."""
    refuse_other_kinds(file)
    if file.architecture in _ARCHITECTURES:
        return partial(_built, _ARCHITECTURES[file.architecture])
    if "tokenizer.ggml.model" not in file.metadata and "token_embd.weight" not in file.tensors:
        raise UnsupportedError(
            f"{file.path} is not a language model: it has no tokenizer or token embedding (its architecture "
            f"is {file.architecture or 'not stated'}). Read it with `quantkit inspect` or `quantkit dequant`."
        )
    raise UnsupportedError(
        f"{file.path} has the architecture {file.architecture or '(none stated)'}, which quantkit cannot "
        f"run. Use a model of architecture {', '.join(_ARCHITECTURES)}."
    )
