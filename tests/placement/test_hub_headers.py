"""`quantkit plan` on a repository, against a mock of the hub that serves ranges."""

import os
import re
from contextlib import suppress
from urllib.parse import unquote

import pytest

import quantkit
from quantkit.sources.remote import parsed
from quantkit.sources.resolve import resolve_model
from tests.commands import run_cli
from tests.convert.checkpoints import write_checkpoint
from tests.convert.mock_hub import _Handler
from tests.convert.test_hub import GGUF_REPO, REPO, disconnect, hub  # noqa: F401
from tests.large_models import write_deepseek_r1
from tests.placement.common import MIB, plan, refusal
from tests.tiny_models import write_llama

RAM = ("--ram", "1GiB")


class RangeHandler(_Handler):
    """Sends GGUF files on to a store, as the hub does."""

    def do_GET(self):
        server, path = self.server, unquote(self.path)
        if not path.endswith(".gguf") or path.rpartition("/")[2] in server.failures:
            return super().do_GET()
        if not path.startswith("/store/"):
            return self.reply(302, b"", {"Location": "/store/" + self.path.split("/", 5)[5]})
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        with (server.folder / path.removeprefix("/store/")).open("rb") as file:
            if server.ignores_ranges:
                with suppress(ConnectionError):
                    self.reply(200, file.read(), {})
                return None
            file.seek(start)
            server.sent.append(last + 1 - start)
            return self.reply(206, file.read(last + 1 - start), {})


@pytest.fixture
def store(hub):  # noqa: F811
    hub.RequestHandlerClass, hub.folder = RangeHandler, hub.root / GGUF_REPO
    hub.sent, hub.ignores_ranges = [], False
    return hub


def test_which_quants_work_and_which_fit(store, r1, tmp_path):
    """DeepSeek-R1 with 256 GiB of RAM and one GPU, before any download."""
    for name in ("IQ2_M", "Q4_K_M"):
        (store.folder / name).mkdir()
    for shard in r1.parent.iterdir():
        os.link(shard, store.folder / "IQ2_M" / shard.name)
    write_deepseek_r1(store.folder / "Q4_K_M", "Q4_K_M", {"*": "Q4_K"})
    fork = write_llama(store.folder / "DeepSeek-R1-IQ2_KS.gguf", types={"blk.1.ffn_up*": "Q8_0"})
    entry = b"blk.1.ffn_up.weight\2\0\0\0" + (256).to_bytes(8, "little") + (512).to_bytes(8, "little")
    fork.write_bytes(fork.read_bytes().replace(entry + b"\x08", entry + b"\x91"))
    (store.folder / "DeepSeek-R1-Q8_0-00001-of-00002.gguf").write_bytes(b"GGUF")

    report = plan(GGUF_REPO, "--ram", "256GiB", "--vram", "24GiB", "-c", 32768)
    quants = {quant["name"]: quant for quant in report["quants"]}
    assert {name for name, quant in quants.items() if quant["fits"]} == {"IQ2_M"}
    assert "error" not in quants["Q4_K_M"]
    assert "blk.1.ffn_up.weight" in quants["IQ2_KS"]["error"]
    assert "missing the shard" in quants["Q8_0"]["error"]
    assert (report["model"], report["fits"]) == (f"{GGUF_REPO}:IQ2_M", True)
    assert sum(store.sent) < 20 * MIB
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_remote_file_is_planned_as_the_local_one_is(store, ignores_ranges):
    store.ignores_ranges = ignores_ranges
    path = write_llama(store.folder / "tiny é-F32.gguf", rope_freqs=True, vocab=8000, width=32, ffn=32)
    assert plan(f"{GGUF_REPO}:f32", *RAM) | {"model": str(path)} == plan(path, *RAM)
    assert len(store.sent) == (0 if ignores_ranges else 3)


def test_a_header_cut_anywhere_asks_for_more(tmp_path):
    """Cut short, the last key would repeat the one before it."""
    path = write_llama(
        tmp_path / "m.gguf", layers=0, vocab=260, metadata={"tokenizer.chat_template.tool": "x"}
    )
    data = path.read_bytes()
    whole = parsed(path, data, len(data))
    assert not any(parsed(path, data[:cut], len(data)) for cut in range(whole.data_start - 31))
    assert parsed(path, data[: whole.data_start], len(data)).entries == whole.entries


def test_each_row_names_what_selects_it(store):
    for name in ("m-Q8_0", "m-UD-Q8_0", "mmproj-F16"):
        write_llama(store.folder / f"{name}.gguf", types="Q8_0")
    (store.folder / "m-Q4_0.gguf").write_bytes((store.folder / "m-Q8_0.gguf").read_bytes()[:100_000])
    (store.folder / "m-Q5_0.gguf").write_bytes(b"GGUF\3\0\0\0\1")
    rows = run_cli("plan", GGUF_REPO, *RAM).stdout.split("\n\n")[0].splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["Q8_0", "UD-Q8_0", "Q4_0", "Q5_0"]
    assert [row.endswith("fits") for row in rows] == [True, True, False, False]
    assert all("incomplete" in row for row in rows[2:])


def test_a_checkpoint_on_the_hub_needs_no_weights(store, disconnect):  # noqa: F811
    before = plan(REPO, *RAM)
    assert not [name for name in store.downloads if name.endswith(".safetensors")]
    resolve_model(REPO)
    disconnect()
    assert plan(REPO, *RAM) == before


@pytest.mark.parametrize("command", [("run", "-p", "hi"), ("bench",)])
def test_what_cannot_run_is_refused_before_its_download(store, command):
    write_llama(store.folder / "m-Q8_0.gguf", tensors={"blk.1.ffn_up.weight": None})
    assert "lacks the tensor blk.1.ffn_up.weight" in refusal(*command, GGUF_REPO)
    assert sum(store.sent) < MIB
    assert "--cpu-moe matches nothing" in refusal(*command, REPO, "--cpu-moe")
    assert not [name for name in store.downloads if name.endswith((".safetensors", ".gguf"))]


def test_a_checkpoint_is_checked_before_its_conversion(tmp_path, cache, monkeypatch):
    write_checkpoint(folder := tmp_path / "checkpoint")
    with pytest.raises(quantkit.Error, match="matches no tensor"):
        quantkit.load(folder, override_tensor="exps=CPU")
    assert not list(cache.rglob("*.gguf"))
    monkeypatch.setattr("quantkit.runtime.placement.hardware.available_memory", lambda: MIB)
    notices = run_cli("run", folder, "--raw", "-p", "a", "-n", 1, "--rope-scale", 2).stderr
    assert notices.index("more RAM than is free") < notices.index("Converting")
    assert notices.count("RoPE scaling") == 1


def test_failures_are_one_line(store, disconnect):  # noqa: F811
    assert "neither GGUF files nor" in refusal("plan", GGUF_REPO, *RAM)
    (store.folder / "m-Q8_0.gguf").write_bytes(b"<html></html>")
    assert "not a GGUF file" in refusal("plan", GGUF_REPO, *RAM)
    assert "has no Q4_0 file" in refusal("plan", f"{GGUF_REPO}:Q4_0", *RAM)
    store.failures["m-Q8_0.gguf"] = 403, "GatedRepo"
    assert "is gated" in refusal("plan", GGUF_REPO, *RAM)
    disconnect()
    assert "cannot be downloaded" in refusal("plan", GGUF_REPO, *RAM)
