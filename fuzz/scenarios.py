"""The commands that `kills.py` interrupts, their tiny inputs, and a hub on loopback to download from."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.convert.mock_hub import MockHub


@dataclass(frozen=True)
class Scenario:
    command: Sequence[str]
    earlier: Sequence[str] = ()
    """Has written another model under the same names."""
    compiles: bool = False
    """It starts with no kernels in the cache."""


_OUT = "-o state/out/model.gguf"
_SHARDS = f"{_OUT} --type Q8_0 --shard-size 200K -t 1"
_CALIBRATED = f"{_OUT} --type Q4_0 --calibration text.txt -c 32 --chunks 2 -t 1"
SCENARIOS = {
    "convert": Scenario(f"convert hub/owner/new {_OUT}".split(), f"convert hub/owner/old {_OUT}".split()),
    "first-use": Scenario(["inspect", "hub/owner/new"]),
    "quantize": Scenario(f"quantize new.gguf {_SHARDS}".split(), f"quantize old.gguf {_SHARDS}".split()),
    "calibrate": Scenario(f"quantize new.gguf {_CALIBRATED}".split()),
    "download-gguf": Scenario(["inspect", "owner/shards:Q8_0"]),
    "download-checkpoint": Scenario(["inspect", "owner/new"]),
    "compile": Scenario(f"dequant mixed.gguf {_OUT} --backend cpu".split(), compiles=True),
}


def write_inputs() -> None:
    """Into the current folder."""
    from quantkit.convert.editing import copied_tensors
    from quantkit.format import open_gguf
    from quantkit.format.output import Output
    from tests.convert.checkpoints import write_checkpoint
    from tests.tiny_models import write_llama

    for seed, name in enumerate(("old", "new")):
        write_checkpoint(Path("hub/owner", name), sharded=True, seed=seed)
        write_llama(Path(f"{name}.gguf"), seed=seed, width=64, ffn=512, heads=2)
    mixed = write_llama(Path("mixed.gguf"), width=64, ffn=128, heads=2, types={"*ffn*": "Q4_0", "*": "Q8_0"})
    Path("text.txt").write_text(" ".join(f"Day {day} saw rain." for day in range(40)), encoding="utf-8")
    Path("hub/owner/shards").mkdir()
    output = Output(Path("hub/owner/shards/tiny-Q8_0.gguf"), shard_size=120_000)
    with open_gguf(mixed) as file:
        output.write(output.lay_out(file.metadata.fields, copied_tensors(file)))


@contextmanager
def start_hub(root: Path) -> Iterator[str]:
    """Gives its address. It has a process of its own, because one that forks must have no threads."""
    with MockHub(root) as hub:
        hub.handle_error = lambda *_: None  # its clients die in the middle of a reply
        server = multiprocessing.get_context("fork").Process(target=hub.serve_forever, daemon=True)
        server.start()
        try:
            yield hub.url
        finally:
            server.kill()
            server.join()
