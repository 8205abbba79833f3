"""For text, it computes what `qwen3` does."""

from quantkit.models.qwen3.torch_config import describe

__all__ = ["describe"]
