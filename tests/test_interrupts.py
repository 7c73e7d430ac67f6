"""Ctrl-C at each entry and exit of a function in turn: afterwards the address must still work."""

import itertools
import sys

import numpy as np
import pytest

from devaddr import DeviceAddress, StateError

# What the allocator's own tables make of an interrupt is not promised: see docs/limits.md.
FILES = ("order.py", "job.py", "loan.py", "stream.py")


def interrupted(call, step):
    """Whether `call` ran far enough to be interrupted at its `step`-th chance."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(FILES) or frame.f_code.co_name == "__del__":
            return None
        if event == "call" and next(lines) == step:
            raise KeyboardInterrupt
        if event == "return" and frame.f_code.co_name != "borrow" and next(lines) == step:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return next(lines) > step


def use(address, values):
    with address.use():
        pass


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", [DeviceAddress.sync_host_to_device, DeviceAddress.async_host_to_device, use])
def test_an_interrupted_call_leaves_nothing_hanging(device, call):
    old, new = np.zeros(1 << 16, "float32"), np.ones(1 << 16, "float32")
    address = DeviceAddress.from_host(old, device=device)
    for step in itertools.count():
        reached = interrupted(lambda: call(address, new), step)
        try:
            assert np.ptp(address.async_device_to_host().wait(10)) == 0
        except StateError as error:
            assert "midway" in str(error)
        address.async_host_to_device(old).wait(10)
        if not reached:
            break
    assert step > 10
