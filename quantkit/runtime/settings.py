"""How a model is to be run. Checked before any file is opened or fetched."""

from dataclasses import dataclass
from functools import cached_property

from quantkit.errors import ArgumentError
from quantkit.kernels.backends import Choice, asked_choice
from quantkit.runtime.checks import MAX_CONTEXT, MAX_THREADS, check_number
from quantkit.runtime.rope import SCALINGS

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Settings:
    device: str = "auto"
    backend: str = "auto"
    context: int | None = None
    threads: int | None = None
    rope_scaling: str | None = None
    rope_scale: float | None = None
    yarn_orig_ctx: int | None = None
    rope_freq_base: float | None = None

    def __post_init__(self) -> None:
        choice = self.choice
        if self.context is not None:
            check_number("The context", self.context, 0, MAX_CONTEXT, whole=True)
        if self.threads is not None:
            check_number("The thread count", self.threads, 1, MAX_THREADS, whole=True)
            if choice == Choice("reference"):
                raise ArgumentError(
                    "The reference backend has no threads of its own. Leave the thread count out."
                )
        if self.rope_scaling is not None and str(self.rope_scaling).lower() not in SCALINGS:
            raise ArgumentError(
                f"There is no RoPE scaling {self.rope_scaling!r}. Use one of: {', '.join(SCALINGS)}."
            )
        if self.rope_scale is not None:
            check_number("The RoPE scale", self.rope_scale, 0.001, MAX_CONTEXT)
        if self.rope_freq_base is not None:
            check_number("The RoPE base", self.rope_freq_base, 1.001, 10**15)
        if self.yarn_orig_ctx is not None:
            check_number("YaRN's original context", self.yarn_orig_ctx, 1, MAX_CONTEXT, whole=True)

    @cached_property
    def choice(self) -> Choice | None:
        """None if it is left to us."""
        return asked_choice(self.device, self.backend)

    def context_for(self, trained: int) -> int:
        return min(DEFAULT_CONTEXT, trained) if self.context is None else int(self.context) or trained
