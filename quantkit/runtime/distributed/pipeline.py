"""A model's layers over several ranks. Rank 0 has the first layers and the user; the last has the head."""

import atexit
import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.metadata import version

from quantkit.checks import MAX_CONTEXT
from quantkit.errors import ArgumentError, Error
from quantkit.notices import no_notices
from quantkit.runtime.cache.step import pages_for
from quantkit.runtime.distributed.hosts import Host, deal_layers
from quantkit.runtime.distributed.ranks import Ranks
from quantkit.runtime.distributed.stage import Stage
from quantkit.runtime.engine import Engine
from quantkit.runtime.fitting import announce_context, default_context
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import gpus_for, host_memory
from quantkit.runtime.placement.wording import layers_text

_LOG = logging.getLogger("quantkit")
_SAMPLED_BYTES = 4096


@contextmanager
def telling_the_others(ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else repr(error)
        ranks.leave(f"Rank {ranks.rank}, on {ranks.host}, failed: {cause}")
        raise


def join(make: Callable[[Settings], Engine], settings: Settings, ranks: Ranks) -> Engine:
    """On rank 0, the engine then runs through all ranks. The others work for it, and exit when it does."""
    host = Host(host_memory(None), list(gpus_for(settings))).part(ranks.local_rank, ranks.local_count)
    with no_notices():
        first = make(settings)
    said = ranks.gather("hosts", [ranks.host, host.capacities, _terms(first, settings)])
    names, capacities, terms = zip(*said, strict=True)
    for rank, own in enumerate(terms):
        if differing := [name for name in terms[0] if own.get(name) != terms[0][name]]:
            raise ArgumentError(f"Ranks 0 and {rank} differ in {differing[0]}. Give every rank the same.")
    runs, context = deal_layers(first, settings, capacities), first.context
    if settings.context is None:
        with no_notices():
            longest = default_context(first, settings, first.placer(host.gpus, host.ram, runs[ranks.rank]))
        context = min(ranks.gather("contexts", longest))
    with no_notices() if ranks.rank else nullcontext():
        announce_context(engine := make(replace(settings, context=context)), settings)
        for rank, (name, layers) in enumerate(zip(names, runs, strict=True)):
            _LOG.info("Rank %d, on %s, has %s.", rank, name, layers_text(layers))
    plan, layout = engine.plan_on(host.gpus, host.ram, runs[ranks.rank])
    stage, homes = Stage(plan, ranks, engine.recording.output.width), layout.homes
    ranks.connect(*(None if home == CPU else int(home.partition(":")[2]) for home in (homes[0], homes[-1])))
    if ranks.rank:
        stage.follow()
    atexit.register(stage.dismiss)
    engine.run_through(stage)
    return engine


def _terms(engine: Engine, settings: Settings) -> dict[str, object]:
    """What the ranks must agree on. Two tunings of one model have the same header, so weights are sampled."""
    digest, tensors = hashlib.sha256(), sorted(engine.file.tensors.items())
    digest.update(repr([(name, tensor.type, tensor.shape) for name, tensor in tensors]).encode())
    for _, tensor in tensors[:: max(len(tensors) // 3, 1)]:
        digest.update(tensor.data.reshape(-1)[:_SAMPLED_BYTES].tobytes())
        tensor.release(0, _SAMPLED_BYTES)
    rope = [settings.rope_scaling, settings.rope_scale, settings.yarn_orig_ctx, settings.rope_freq_base]
    windows = engine.caches.windows(pages_for(MAX_CONTEXT))
    return {
        "their versions of quantkit": version("quantkit"),
        "their models": digest.hexdigest(),
        "the context (-c)": None if settings.context is None else engine.context,
        "the number of snapshots (-ctxcp, -cram, -np)": engine.state_slots,
        "the room for windows (--swa-full, -np, --mmproj)": windows and windows.page_count,
        "the RoPE options": rope,
        "--rank-split": settings.rank_shares,
    }
