import json
from functools import cache

from quantkit.format import open_gguf
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings
from tests.commands import run_cli

MIB, GIB = 1 << 20, 1 << 30
_opened = cache(open_gguf)


def plan(model, *options):
    result = run_cli("plan", model, "--json", *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*arguments, status=1):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (status, ""), result.stderr
    return result.stderr.splitlines()[-1]


def total(device):
    return device["weight_bytes"] + device["kv_cache_bytes"] + device["state_bytes"] + device["work_bytes"]


def placer_for(path, *gibibytes, ram=64, **settings):
    """For a machine with GPUs of those sizes. The path must be one that never changes."""
    machine = Settings(ram=int(ram * GIB), vram=[int(size * GIB) for size in gibibytes], **settings)
    return Engine(_opened(path), machine).placer()


def layout_of(path, *gibibytes, context=4096, **settings):
    return placer_for(path, *gibibytes, **settings).place(context)


def expert_devices(layout):
    """By layer, for the layers that have routed experts."""
    found = {
        int(node.down.split(".")[1]): device
        for device, share in layout.shares.items()
        for node in share.nodes
        if hasattr(node, "router")
    }
    return dict(sorted(found.items()))
