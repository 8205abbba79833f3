"""The report of `quantkit plan`, for people."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from quantkit.runtime.options.rules import CPU
from quantkit.runtime.placement.wording import size_text

_Report: TypeAlias = Mapping[str, Any]
_PARTS = ("weight_bytes", "kv_cache_bytes", "state_bytes", "work_bytes")


def lines_of(report: _Report) -> Iterator[str]:
    if "quants" in report:
        yield from _table([["Quant", "Size", "Estimate", "Verdict"], *map(_quant_row, report["quants"])])
        yield ""
    yield f"{report['model']} ({report['architecture']}, {size_text(report['tensor_bytes'])})"
    yield ""
    rows = [["Device", "Weights", "KV cache", "State", "Work", "Total", "Capacity", "Holds"]]
    rows += map(_device_row, report["devices"])
    shown = [index for index, title in enumerate(rows[0]) if title != "State" or report["state_bytes"]]
    yield from _table([[row[index] for index in shown] for row in rows])
    yield ""
    yield f"Fits:            {_verdict(report)}"
    types = "/".join(dict.fromkeys([report["cache_type_k"], report["cache_type_v"]]))
    size, cells = size_text(report["kv_cache_bytes"]), report["kv_cache_cells"]
    yield f"KV cache:        {size}, {cells:,} cells of {types}"
    if report["window_cells"]:
        snapshots = f"room for {report['window_snapshots']:,} snapshot(s) in RAM, counted as state"
        yield f"Windowed layers: {report['window_cells']:,} cells, and {snapshots}"
    if report["lookup_bytes"] >> 20:
        yield f"Left on disk:    {size_text(report['lookup_bytes'])}, of which only the rows in use are read"
    if recoded := sum(device["recoded_bytes"] for device in report["devices"]):
        yield f"Spare RAM:       up to {size_text(recoded)} more is used to decode IQ1 to IQ3 weights faster"
    if cached := sum(device["expert_cache_bytes"] for device in report["devices"]):
        yield f"Expert cache:    {size_text(cached)} of the GPU's weights are the experts lately chosen most"
    if streamed := sum(device["streamed_bytes"] for device in report["devices"]):
        steps = f"each step of up to {report['step_rows']:,} tokens"
        yield f"Prompts:         {steps} streams at most {size_text(streamed)}, where that beats the CPU"
    if report["state_sequences"]:
        copies = f"{report['state_sequences']:,} sequence(s) and {report['state_snapshots']:,} snapshot(s)"
        yield f"State:           {size_text(report['state_bytes'])}, for {copies}, whatever the context"
    if encoder := report["image_encoder"]:
        yield f"Images:          {size_text(encoder['bytes'])} on {encoder['device']}, from the first image"
    yield f"Largest context: {_largest(report)}"
    if empty := report["estimated_decode_tokens_per_s"]:
        full = report["estimated_decode_tokens_per_s_when_full"]
        rates = ", ".join(
            dict.fromkeys(_bandwidth(each) for each in report["devices"] if each["bandwidth_source"])
        )
        bound = "" if cached else "at most "
        yield f"Decode estimate: {bound}{empty:,.1f} tokens/s, and {full:,.1f} with a full context,"
        yield f"                 from memory bandwidth alone: {rates}"
        if cached:
            yield "                 with all experts as likely. The cache gains where they are not"


def _bandwidth(device: _Report) -> str:
    gigabytes = device["bandwidth_bytes_per_s"] / 1e9
    return f"{device['name']} {gigabytes:,.0f} GB/s ({device['bandwidth_source']})"


def _name(device: _Report) -> str:
    return f"host {device['host']} {device['name']}" if "host" in device else str(device["name"])


def _total(device: _Report) -> int:
    return sum(device[part] for part in _PARTS)


def _device_row(device: _Report) -> list[str]:
    sizes = [*(device[part] for part in _PARTS), _total(device), device["capacity_bytes"]]
    return [_name(device), *map(size_text, sizes), device["holds"]]


def _quant_row(quant: _Report) -> list[str]:
    if "error" in quant:
        return [quant["name"], "", "", f"cannot run: {quant['error']}"]
    speed = f"{rate:,.1f} tokens/s" if (rate := quant["estimated_decode_tokens_per_s"]) else ""
    return [
        quant["name"],
        size_text(quant["tensor_bytes"]),
        speed,
        "fits" if quant["fits"] else "does not fit",
    ]


def _verdict(report: _Report) -> str:
    short = [device for device in report["devices"] if _total(device) > device["capacity_bytes"]]
    if not short:
        return f"yes, with a context of {report['context']:,} tokens"
    lacks = " and ".join(f"{_name(d)} lacks {size_text(_total(d) - d['capacity_bytes'])}" for d in short)
    can_map = all(d["name"] == CPU and _total(d) - d["weight_bytes"] <= d["capacity_bytes"] for d in short)
    return f"no: {lacks}" + (". It would still run from the file's memory map, slowly" if can_map else "")


def _largest(report: _Report) -> str:
    most, on_gpus = report["max_context"], report["max_gpu_context"]
    if not most:
        return "none fits"
    apart = f", or {on_gpus:,} with all attention on GPUs" if 0 < on_gpus < most else ""
    return f"{most:,} tokens{apart} (the file states {report['trained_context']:,})"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The first and last columns are text, and the others numbers."""
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *numbers, note in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, numbers, widths), note])
