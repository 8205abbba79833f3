"""How a server is to behave, apart from how its models are run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from quantkit.serve.catalog import Card


@dataclass(frozen=True)
class Config:
    host: str = "127.0.0.1"
    port: int = 8080
    api_keys: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    ssl_key_file: str | None = None
    ssl_cert_file: str | None = None
    page: bool = True

    slots: int = 4
    step_rows: int | None = None
    max_queue: int = 64
    max_body: int = 64 << 20
    max_text: int = 4 << 20
    """Of a body, apart from its images."""
    timeout: float = 60
    ping_seconds: float = 10
    cache_prompt: bool = True
    warm_up: bool = True
    verbose: bool = False

    max_models: int = 4
    """Loaded at once; 0 for no limit."""
    idle_seconds: float | None = None
    """Until an unused model is unloaded; below 0, never. Requests can ask for others, unless it is None."""
    rescan: "Callable[[], Sequence[Card]] | None" = None
    """Gives the models to offer now, with the same card as before for one that has not changed."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the fields that a request leaves out."""
    template: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    splits_reasoning: bool = True
    prefill: bool = True
    suffix_first: bool = False

    @property
    def places(self) -> int:
        """How many replies of a model can be open at once."""
        return self.slots + self.max_queue
