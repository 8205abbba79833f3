"""GGUF weights inside PyTorch, where they stay packed."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("quantkit.torch needs PyTorch. Run: pip install torch", name="torch")

from quantkit.torch.loading import load
from quantkit.torch.modules import Embedding, Linear

__all__ = ["Embedding", "Linear", "load"]
