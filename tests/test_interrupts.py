"""Ctrl-C, and a finalizer that calls devaddr, at each point of a call in turn: nothing may be lost or left over."""

import contextlib
import gc
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, assert_holds, background, ramp, settled, used_elsewhere

import devaddr
from devaddr import DeviceAddress, StateError

OLD, NEW = ramp(20_000), -ramp(20_000)  # too large for the path that enters no operation
PACKAGE = devaddr.__file__.removesuffix("__init__.py")
STRIDE = 7  # one point in so many is tried; the soak tries the others


@pytest.fixture(autouse=True)
def swallowed(monkeypatch):
    """Python swallows a Ctrl-C that lands in a finalizer. pytest would keep it, and with it the frames."""
    kinds = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda event: kinds.add(event.exc_type))
    yield
    assert kinds <= {KeyboardInterrupt}


def broken_into(call, step, intruder):
    """Run `intruder` at the `step`-th point of `call` where Python runs signal handlers. Says if there is one."""
    points = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE) and next(points) == step:
            sys.setprofile(None)
            intruder()

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            call()
        finally:
            sys.setprofile(None)
    return next(points) > step


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def use(address):
    with address.use():
        pass


CALLS = {
    "write": lambda address: address.sync_host_to_device(NEW),
    "async write": lambda address: address.async_host_to_device(NEW),
    "held write": lambda address: address.async_host_to_device(NEW, hold=True),
    "evict": lambda address: DeviceAddress.from_host(NEW, device=address.device),
    "first small write": lambda address: DeviceAddress.from_host(NEW[:8], device=address.device),
    "offload": lambda address: address.offload("file"),
    "use": use,
    "view": lambda address: address.view(8).free(),
}


@pytest.fixture
def room_for_one(device):
    before = settled(device)
    device.set_memory_limit(before.allocated + OLD.nbytes * 3 // 2)
    yield
    device.set_memory_limit()
    assert settled(device)._replace(peak=0, reserved=0) <= before._replace(peak=0, reserved=0)


def check_whole_and_movable(address):
    found = address.async_device_to_host().wait(PATIENCE)
    assert np.array_equal(found, OLD) or np.array_equal(found, NEW)
    address.prefetch().wait(PATIENCE)
    with DeviceAddress.from_host(OLD, device=address.device):
        assert address.location == "host"
    assert NEW.flags.writeable


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_at_any_point_leaves_all_of_a_write_or_none_and_leaks_nothing(device, room_for_one, call):
    for step in itertools.count(0, STRIDE):
        with DeviceAddress.from_host(OLD, device=device) as address:
            reached = broken_into(lambda: CALLS[call](address), step, ctrl_c)
            check_whole_and_movable(address)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not reached:
            break
    assert step > STRIDE


@pytest.mark.parametrize("tier", ["host", "file"])
def test_ctrl_c_while_the_last_reference_goes_leaves_nothing_counted(device, room_for_one, tier):
    before = device.memory_stats()
    for step in range(2):
        addresses = [DeviceAddress.from_host(OLD, device=device)]
        addresses[0].offload(tier).wait(PATIENCE)
        broken_into(addresses.clear, step, ctrl_c)
        assert settled(device)[4:] == before[4:]


def test_ctrl_c_while_the_last_reference_goes_does_not_cost_the_deleter_its_call():
    memory = np.zeros(4, "uint8")
    for step in itertools.count():
        calls = []
        addresses = [DeviceAddress.from_pointer(memory.ctypes.data, 4, "uint8", device="cpu", deleter=calls.append)]
        reached = broken_into(addresses.clear, step, ctrl_c)
        assert len(calls) == 1
        if not reached:
            break
    assert step > 2


def test_ctrl_c_ends_a_call_that_waits_for_its_turn(device):
    address = DeviceAddress.from_host(OLD, device=device)
    for call in (CALLS["write"], use):
        with used_elsewhere(address, "r"), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            call(address)
        assert_holds(address, OLD)


def test_the_programs_own_handler_gets_the_signal_once(device):
    address, seen = DeviceAddress.from_host(OLD, device=device), []
    usual = signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    try:
        assert broken_into(lambda: address.sync_host_to_device(NEW), 50, ctrl_c)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert seen == [signal.SIGINT]
    assert_holds(address, NEW)


def test_a_finalizer_at_any_point_can_free_and_is_otherwise_served_or_refused(device):
    before, outcomes = settled(device), set()
    for step in itertools.count(0, STRIDE):
        other, spare = (DeviceAddress.from_host(OLD, device=device) for _ in range(2))

        def finalizer(other=other, spare=spare):
            spare.free()
            try:
                assert_holds(other.to(format="ND"), OLD)
                outcomes.add("served")
            except StateError as error:
                outcomes.add(str(error).partition(",")[0])

        made = []
        reached = broken_into(
            lambda made=made: made.append(DeviceAddress.from_host(NEW, device=device)), step, finalizer
        )
        assert_holds(made.pop(), NEW)
        if not reached:
            break
    assert outcomes == {"served", "a finalizer interrupted devaddr's bookkeeping"}
    del other, spare, finalizer
    time.sleep(0.01)  # the finalizers' thread frees what could not be freed on the spot
    assert settled(device).allocated <= before.allocated


def test_a_finalizer_that_waits_for_the_call_it_interrupted_is_refused(monkeypatch):
    monkeypatch.setattr("devaddr.runtime.order._FINALIZER_PATIENCE", 0.01)
    address, errors = DeviceAddress.from_host(OLD, device="cpu"), set()

    def finalizer():
        try:
            address.sync_device_to_host()
        except StateError as error:
            errors.add(str(error).split()[0])

    for step in range(0, 200, 3 * STRIDE):
        background(broken_into, lambda: address.sync_host_to_device(NEW), step, finalizer).result(PATIENCE)
    assert "deadlock:" in errors
    assert_holds(address, NEW)


@pytest.mark.parametrize("tier", ["device", "file"])
def test_a_finalizer_in_a_cycle_finds_its_address_intact(device, tier):
    """Python calls the finalizers of a cycle in any order, and clears weak references before them."""
    before, found = settled(device), []

    class Owner:
        def __del__(self):
            DeviceAddress.from_host(NEW, device=device).offload("file").wait(PATIENCE)  # takes what has come back
            found.append(self.address.sync_device_to_host())
            self.address.offload("host").wait(PATIENCE)

    address = DeviceAddress.from_host(OLD, device=device)
    if tier == "file":
        address.offload("file").wait(PATIENCE)
    gc.collect()
    owner = Owner()
    owner.address, owner.itself = address, owner
    del owner, address
    gc.collect()
    np.testing.assert_array_equal(found, [OLD])
    gc.collect()
    assert settled(device)[4:] == before[4:]
