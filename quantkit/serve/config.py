"""How a server is to behave, apart from how its model is run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Config:
    names: tuple[str, ...]
    """Of the model. Replies carry the first."""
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
    max_body: int = 4 << 20
    timeout: float = 60
    cache_prompt: bool = True
    warm_up: bool = True
    verbose: bool = False

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the fields that a request leaves out."""
    template: str | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    splits_reasoning: bool = True
