"""For text, it computes what `qwen2` does."""

from quantkit.models.qwen2.torch_config import describe

__all__ = ["describe"]
