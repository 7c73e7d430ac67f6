"""A signal, and a finalizer that calls devaddr, at each point of a call in turn: nothing may be lost or left over."""

import contextlib
import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading
import time
from concurrent import futures

import numpy as np
import pytest
from support import (
    PATIENCE,
    assert_holds,
    background,
    cuda,
    need_cuda,
    need_pointers,
    ramp,
    run_python,
    settled,
    used_elsewhere,
)

import devaddr
from devaddr import DeviceAddress, StateError

OLD, NEW = ramp(20_000), -ramp(20_000)
PACKAGE = devaddr.__file__.removesuffix("__init__.py")
STRIDE = 7  # one point in so many is tried; the soak tries the others


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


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


@contextlib.contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def use(address, stream=None):
    with address.use(stream):
        pass


CALLS = {
    "write": lambda address: address.sync_host_to_device(NEW),
    "checked write": lambda address: address.sync_host_to_device(NEW.astype("float64"), overflow="raise"),
    "async write": lambda address: address.async_host_to_device(NEW),
    "held write": lambda address: address.async_host_to_device(NEW, hold=True),
    "evict": lambda address: DeviceAddress.from_host(NEW, device=address.device),
    "first small write": lambda address: DeviceAddress.from_host(NEW[:8], device=address.device),
    "offload": lambda address: address.offload("file"),
    "use": use,
    "view": lambda address: address.view(8).free(),
}


def offloaded(stats):
    return stats.offloaded_host, stats.offloaded_file


@pytest.fixture
def room_for_one(device):
    before = settled(device)
    device.set_memory_limit(before.allocated + OLD.nbytes * 3 // 2)
    yield
    device.set_memory_limit()
    after = settled(device)
    for field in ("allocated", "pinned", "offloaded_host", "offloaded_file"):
        assert getattr(after, field) <= getattr(before, field), field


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
    assert step


@pytest.mark.parametrize("tier", ["host", "file"])
def test_dropping_addresses_and_exports_runs_no_python_for_ctrl_c_to_land_in(device, room_for_one, tier):
    need_pointers(device)
    before = device.memory_stats()
    address, moved = DeviceAddress.from_host(OLD, device=device), DeviceAddress.from_host(OLD[:100], device=device)
    moved.offload(tier).wait(PATIENCE)
    references = [address.__dlpack__(), address, moved, DeviceAddress.from_dlpack(OLD)]
    del address, moved
    device.synchronize(PATIENCE)
    assert not broken_into(references.clear, 0, ctrl_c)
    after = settled(device)
    assert (after.allocated, offloaded(after)) == (before.allocated, offloaded(before))


def test_bookkeeping_touches_no_signal_handler(device):
    """The profiler sees each call of `signal`'s C functions, and of the Python functions around them."""
    x, stream, seen = DeviceAddress.from_host(OLD, device=device), device.stream(), set()

    def operator():
        out = DeviceAddress.empty(x.shape, x.dtype, device=device)
        with devaddr.use(stream, reads=(x, x.view(8)), writes=(out,)), x.use(stream, "r"):
            out.free()

    def profiled(call):
        sys.setprofile(lambda frame, event, function: event == "c_call" and seen.add(function.__module__))
        try:
            call()
        finally:
            sys.setprofile(None)
        return "_signal" in seen

    operator()  # takes a segment from the driver
    assert not profiled(operator)
    assert profiled(lambda: x.offload().wait(PATIENCE))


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


def test_ctrl_c_while_the_last_reference_goes_is_not_lost():
    for step in itertools.count():
        wrap = {"device": "cpu", "deleter": id}
        addresses, went_on = [DeviceAddress.from_pointer(OLD.ctypes.data, 4, "uint8", **wrap) for _ in range(2)], []

        def drop(addresses=addresses, went_on=went_on):
            addresses.clear()
            time.sleep(0)
            went_on.append(True)

        if not broken_into(drop, step, ctrl_c):
            break
        assert not went_on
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
    with handling(signal.SIGINT, lambda number, frame: seen.append(number)):
        assert broken_into(lambda: CALLS["checked write"](address), 80, ctrl_c)
    assert seen == [signal.SIGINT]
    assert_holds(address, NEW)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGALRM])
def test_another_signal_that_raises_is_put_off_too(device, room_for_one, number):
    with handling(number, signal.default_int_handler):
        for step in itertools.count(0, STRIDE):
            with DeviceAddress.from_host(OLD, device=device) as address:
                reached = broken_into(lambda: CALLS["evict"](address), step, lambda: signal.raise_signal(number))
                check_whole_and_movable(address)
            if not reached:
                break
    assert step > STRIDE


def within_a_call(call):
    DeviceAddress.from_pointer(OLD.ctypes.data, 4, "uint8", device="cpu", deleter=lambda _: call()).free()


def test_every_signal_is_handled_though_the_first_handler_raises():
    seen = []

    def handler(number, frame):
        seen.append(number)
        raise SystemExit

    with handling(signal.SIGTERM, handler), handling(signal.SIGHUP, handler), pytest.raises(SystemExit):
        within_a_call(lambda: (signal.raise_signal(signal.SIGTERM), signal.raise_signal(signal.SIGHUP)))
    assert sorted(seen) == [signal.SIGHUP, signal.SIGTERM]


def test_a_handler_that_was_saved_within_a_call_works_after_it():
    saved = []
    within_a_call(lambda: saved.append(signal.signal(signal.SIGINT, signal.SIG_IGN)))
    signal.signal(signal.SIGINT, saved[0])
    with pytest.raises(KeyboardInterrupt):
        ctrl_c()
    within_a_call(list)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_child_forked_within_a_call_has_ctrl_c():
    script = """if True:
        import os, signal, devaddr
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def deleter(_):
            if not os.fork():
                try:
                    signal.raise_signal(signal.SIGINT)
                except KeyboardInterrupt:
                    os._exit(7)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        devaddr.DeviceAddress.from_pointer(id(0), 4, "uint8", device="cpu", deleter=deleter).free()
    """
    assert run_python("-c", script, device="cpu").stdout == "7\n"


def test_a_handler_that_c_code_installed_stays(tmp_path):
    seen = []
    with handling(signal.SIGUSR1, lambda number, frame: seen.append(number)), open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            within_a_call(lambda: signal.raise_signal(signal.SIGUSR1))
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "dump").read_text().count("most recent call first") == len(seen) == 2


def test_ctrl_c_stops_load_weights_in_a_callback_and_a_pipe_does_not_block_it(tmp_path):
    devaddr.save_weights(tmp_path / "w", {"w": DeviceAddress.from_host(OLD, device="cpu")})
    went_on = []
    with pytest.raises(KeyboardInterrupt):
        devaddr.load_weights(tmp_path / "w", device="cpu", format=lambda *_: went_on.append(ctrl_c()))
    assert not went_on
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(devaddr.FileFormatError, match="is a pipe"):
        devaddr.load_weights(tmp_path / "pipe", device="cpu")


def test_a_handler_can_read_the_address_that_the_interrupted_call_waits_to_write(device, monkeypatch):
    monkeypatch.setattr("devaddr.runtime.signals.GRACE", PATIENCE)
    address, found, main = DeviceAddress.from_host(OLD, device=device), [], threading.get_ident()
    opened = threading.Event()

    def hold_up():
        with address.use():
            opened.set()
            time.sleep(0.05)
            signal.pthread_kill(main, signal.SIGTERM)
            time.sleep(0.1)

    with handling(signal.SIGTERM, lambda *_: found.append(address.sync_device_to_host())):
        holder = background(hold_up)
        opened.wait(PATIENCE)
        address.sync_host_to_device(NEW)
        holder.result(PATIENCE)
    assert len(found) == 1
    assert_holds(address, NEW)


def test_a_time_out_ends_a_call_that_goes_on_waiting(device, monkeypatch):
    monkeypatch.setattr("devaddr.runtime.signals.GRACE", 0.02)
    address = DeviceAddress.from_host(OLD, device=device)
    with handling(signal.SIGALRM, lambda *_: sys.exit()), used_elsewhere(address, "r"), pytest.raises(SystemExit):
        threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM)).start()
        address.sync_host_to_device(NEW)
    assert_holds(address, OLD)


def test_a_finalizer_at_any_point_can_free_and_copy(device):
    before, found = settled(device), []
    for step in itertools.count(0, STRIDE):
        other, spare = (DeviceAddress.from_host(OLD, device=device) for _ in range(2))

        def finalizer(other=other, spare=spare):
            spare.free()
            found.append(np.array_equal(other.to(format="ND").sync_device_to_host(), OLD))

        made = []

        def upload(made=made):
            made.append(DeviceAddress.from_host(NEW.astype("float64"), "float32", device=device, overflow="raise"))

        reached = broken_into(upload, step, finalizer)
        assert_holds(made.pop(), NEW)
        if not reached:
            break
    assert found == [True] * (step // STRIDE) and found
    del other, spare, finalizer
    assert settled(device).allocated <= before.allocated


def test_a_finalizer_at_any_point_of_a_conversion_can_convert_and_wait_for_another_thread(device):
    source, other = (DeviceAddress.from_host(values, device=device) for values in (NEW, OLD))
    target, found = DeviceAddress(NEW.shape, "float64", device=device), []

    def convert():
        found.append(np.array_equal(other.to(dtype="float64").sync_device_to_host(), OLD))

    def finalizer():
        convert()
        background(convert).result(PATIENCE / 6)

    convert()  # so that no step waits for a kernel to compile
    for step in itertools.count(0, STRIDE // 2):
        target.fill(0).wait(PATIENCE)
        reached = background(broken_into, lambda: target.sync_device_to_device(source), step, finalizer)
        if not reached.result(PATIENCE / 3):
            break
        np.testing.assert_array_equal(target.sync_device_to_host(), NEW)
    assert len(found) > 3 and all(found)


def test_a_finalizer_that_waits_for_the_call_it_interrupted_is_refused():
    address, errors = DeviceAddress.from_host(OLD, device="cpu"), set()

    def finalizer():
        try:
            address.sync_device_to_host()
        except StateError as error:
            errors.add(str(error).split()[0])

    for step in range(0, 200, 3 * STRIDE):
        background(broken_into, lambda: CALLS["checked write"](address), step, finalizer).result(PATIENCE)
    assert "deadlock:" in errors
    assert_holds(address, NEW)


def collect_with(addresses, finalizer):
    """Python calls the finalizers of a cycle in any order, here the address's first, and clears weak references."""

    class Owner:
        def __del__(self):
            finalizer(self.address)

    gc.collect(1)
    owner = Owner()
    owner.address, owner.itself = addresses.pop(), owner
    del owner
    gc.collect()


@pytest.mark.parametrize("place", ["device", "file", "checkpoint"])
def test_a_finalizer_in_a_cycle_finds_its_address_intact(device, place, tmp_path):
    before, found = settled(device), []

    def finalizer(address):
        DeviceAddress.from_host(NEW, device=device).offload("file").wait(PATIENCE)  # takes what has come back
        found.append(address.sync_device_to_host())
        address.offload("host").wait(PATIENCE)

    addresses = [DeviceAddress.from_host(OLD, device=device)]
    if place == "checkpoint":
        devaddr.save_weights(tmp_path / "w", {"w": addresses.pop()})
        addresses += devaddr.load_weights(tmp_path / "w", device=device).values()
    if place != "device":
        addresses[0].offload("file").wait(PATIENCE)
    collect_with(addresses, finalizer)
    np.testing.assert_array_equal(found, [OLD])
    assert offloaded(settled(device)) == offloaded(before)


def test_a_finalizer_in_a_cycle_never_reads_foreign_memory_after_its_deleter():
    memory, found = OLD.copy(), []

    def finalizer(address):
        with contextlib.suppress(StateError):
            found.append(address.sync_device_to_host())

    wrap = {"device": "cpu", "deleter": lambda _: memory.fill(0)}
    collect_with([DeviceAddress.from_pointer(memory.ctypes.data, OLD.shape, OLD.dtype, **wrap)], finalizer)
    assert not memory.any() and all(np.array_equal(values, OLD) for values in found)


def test_a_stream_that_is_told_to_wait_at_any_point_of_use_does_not_hang_it(device):
    """The wait is for a read that follows the block, if that was entered first. Then the block must not follow it."""
    address, stream, other = DeviceAddress.from_host(OLD, device=device), device.stream(), device.stream()
    for step in itertools.count():
        waits = []
        address.offload().wait(PATIENCE)  # so that entering the block takes several steps

        def race(waits=waits):
            waits.append(background(lambda: stream.wait(address.async_device_to_host(stream=other))))
            futures.wait(waits, 0.002)

        reached = background(broken_into, lambda: use(address, stream), step * STRIDE, race).result(PATIENCE / 6)
        futures.wait(waits, PATIENCE)
        device.synchronize(PATIENCE / 6)
        if not reached:
            break
    assert step > 5


def test_ctrl_c_as_a_block_on_a_foreign_stream_ends_is_not_lost(device):
    need_cuda(device)
    address, stream = DeviceAddress.from_host(OLD, device=device), int(cuda(device, "cuStreamCreate", 1))

    def press(frame, event, _):
        if event == "call" and frame.f_code.co_name == "record":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        try:
            with address.use(stream):
                sys.setprofile(press)
            for _ in range(1000):
                time.sleep(0.001)
        finally:
            sys.setprofile(None)


def test_a_finalizer_just_before_a_driver_call_leaves_its_context_current(device):
    need_cuda(device)
    address, on_disk = (
        DeviceAddress.from_host(OLD, device=device),
        DeviceAddress(4, "int8", device="cpu", location="file"),
    )
    nested = []

    def finalize(frame, event, _):
        if event == "call" and frame.f_code.co_name == "call" and frame.f_code.co_filename.endswith("driver.py"):
            is_copy = "Memcpy" in getattr(frame.f_locals.get("function"), "__name__", "")
            nested.extend([on_disk.sync_device_to_host(dtype="int16")] if is_copy else [])

    sys.setprofile(finalize)
    try:
        assert_holds(address, OLD)
    finally:
        sys.setprofile(None)
    assert nested
