"""transformers' GraniteMoe or GraniteMoeShared."""

from quantkit.models.granite.torch_config import describe

__all__ = ["describe"]
