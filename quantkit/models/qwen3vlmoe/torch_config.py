"""For text, it computes what `qwen3moe` does."""

from quantkit.models.qwen3moe.torch_config import describe

__all__ = ["describe"]
