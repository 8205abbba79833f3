"""Events and pinned memory, and the fake driver's checks of how they are used."""

import gc

import numpy as np
import pytest

from quantkit.errors import DeviceError
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.streams import Event, Pinned, seconds
from tests.gpu.emulator import emulation_of
from tests.gpu.test_driver import Add, counter, emulate, gpu  # noqa: F401


def relay(card, without=""):
    """Sends 1 and then 2 through one pair of buffers, and gives what the main stream saw."""
    host, landing, seen = Pinned(card, 1), card.allocate(1), card.allocate(2)
    arrived, read = Event(card), Event(card)
    card.synchronize()
    for value in (1, 2):
        if without != "host":
            arrived.synchronize()
        host.array[0] = value
        if without != "read":
            read.hold(card.copy_stream)
        host.upload(landing, card.copy_stream)
        arrived.record(card.copy_stream)
        if without != "arrived":
            arrived.hold()
        card.copy(seen.part(value - 1), landing)
        read.record()
    return card.download(seen, (2,), np.uint8).tolist()


def test_events_order_two_streams_and_the_host(gpu):  # noqa: F811
    assert relay(gpu) == [1, 2]
    gc.collect()
    calls = emulation_of(gpu).calls
    assert (calls["cuEventDestroy_v2"], calls["cuMemFreeHost"]) == (2, 1)


@pytest.mark.parametrize(
    ("without", "report"),
    [("host", "changed pinned memory"), ("read", "no event orders"), ("arrived", "no event orders")],
)
def test_each_missing_wait_is_caught(gpu, without, report):  # noqa: F811
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        relay(gpu, without)
    assert report in emulation_of(gpu).report


def test_pageable_memory_is_refused_on_the_copy_stream(gpu):  # noqa: F811
    target, values = counter(gpu), np.zeros(4, np.uint8)
    with gpu, pytest.raises(DeviceError, match="INVALID_VALUE"):
        gpu.driver.call("cuMemcpyHtoDAsync_v2", target.address, values.ctypes.data, 4, gpu.copy_stream)
    assert "pageable" in emulation_of(gpu).refusals.pop()


def test_events_time_what_lies_between_them(gpu):  # noqa: F811
    emulation_of(gpu).cost = lambda launched: launched.blocks / 4
    total = counter(gpu)
    gpu.run([Launch(Add(), 100, total, 1)])
    assert seconds(gpu, lambda: gpu.run([Launch(Add(), 3, total, 1)])) == 0.75
