"""What a command reads besides the GGUF file that its MODEL becomes."""

import os
from pathlib import Path


def checkpoint_files(model: str) -> list[Path]:
    from quantkit.sources.spec import parse_spec

    location = parse_spec(model).location
    if isinstance(location, str) or not os.path.isdir(location):
        return []
    return [
        path for path in location.iterdir() if path.suffix in (".safetensors", ".json", ".model", ".jinja")
    ]
