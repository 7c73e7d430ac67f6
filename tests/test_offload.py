"""Explicit offload and prefetch, and the file tier."""

import contextlib
import errno
import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import (
    MIB,
    PATIENCE,
    assert_holds,
    background,
    driver_calls,
    fill_kernel,
    held_stream,
    is_opencl,
    libcuda,
    need_cuda,
    need_pointers,
    need_simulator,
    ramp,
    run_script,
    settled,
    still_running,
    tiled,
    used_elsewhere,
    whereabouts,
)

import devaddr
from devaddr import DeviceAddress, FileFormatError, OutOfMemoryError, StateError

both_tiers = pytest.mark.parametrize("tier", ["host", "file"])
needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")


@pytest.fixture
def spill(device, tmp_path):
    """The directory of a new spill file."""
    device.set_memory_limit(directory=tmp_path)
    yield tmp_path
    device.set_memory_limit()


@pytest.fixture
def taken(device):
    """How far a statistic is above what it was when the test began."""
    start = settled(device)
    return lambda field="allocated": getattr(device.memory_stats(), field) - getattr(start, field)


def noise(nbytes, seed=0):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)


def placed(device, values, tier, **options):
    address = DeviceAddress.from_host(values, device=device, **options)
    go(address, tier).wait(PATIENCE)
    assert address.location == tier
    return address


def go(address, tier):
    return address.prefetch() if tier == "device" else address.offload(tier)


def open_files(directory, process="self"):
    """The descriptors of a process within `directory`, as paths that open the same files."""
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [link] * os.readlink(link).startswith(f"{directory}/")
    return found


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def test_bytes_move_as_they_lie_between_any_two_tiers(device, taken):
    image = noise(2 * 9 * 5 * 16 * 2).tobytes()  # not even the padding is touched
    address = DeviceAddress((1, 17, 9, 5), "float16", "NC1HWC0", device=device)
    address.write_bytes(image)
    for tier in ["host", "file", "device", "file", "host", "device", "device", "host", "host", "file", "file"]:
        assert go(address, tier).wait(PATIENCE) is None
        assert (address.location, address.read_bytes()) == (tier, image)
        expected = {"device": (3072, 0, 0), "host": (0, 2880, 0), "file": (0, 0, 2880)}[tier]
        assert (taken(), taken("offloaded_host"), taken("offloaded_file")) == expected
    address.free()
    assert taken("offloaded_file") == 0


@both_tiers
@pytest.mark.parametrize("nbytes", [1, 4097, 2 * MIB, 2 * MIB + 1, 28_824_000])
def test_any_size_comes_back_exactly(device, tier, nbytes):
    values = noise(nbytes)
    address = placed(device, values, tier)
    address.prefetch()
    assert address.read_bytes() == values.tobytes() and address.location == "device"


@both_tiers
def test_an_unwritten_or_empty_address_has_nothing_to_move(device, taken, tier):
    for address in (DeviceAddress((5,), "int32", device=device), DeviceAddress.from_host(ramp((0, 3)), device=device)):
        address.offload(tier).wait(PATIENCE)
        address.prefetch().wait(PATIENCE)
        assert (address.location, taken(), taken(f"offloaded_{tier}")) == ("none", 0, 0)
        assert_holds(address, np.zeros(address.shape))


def test_bad_calls_are_refused(device):
    address = DeviceAddress.from_host(ramp(4), device=device)
    with pytest.raises(ValueError, match="prefetch"):
        address.offload("device")
    address.free()
    for call in (address.offload, address.prefetch):
        with pytest.raises(StateError, match="freed"):
            call()


@both_tiers
def test_offload_follows_a_pending_write_and_a_pending_read(device, taken, tier):
    address = DeviceAddress((256,), "int32", device=device)
    address.async_host_to_device(np.full(256, 7, np.int32))
    with held_stream(device) as stream:
        read = address.async_device_to_host(stream=stream)
        task = address.offload(tier)
        assert still_running(task) and (address.location, taken()) == ("device", 1024)
    task.wait(PATIENCE)
    assert (address.location, taken()) == (tier, 0)
    assert read.wait(PATIENCE).tolist() == address.sync_device_to_host().tolist() == [7] * 256


def test_queued_moves_and_copies_run_in_the_order_of_their_calls(device, taken):
    address, reads = DeviceAddress((64,), "int32", device=device), []
    tiers = ["file", "device", "host", "file", "host", "device", "host"]
    with held_stream(device) as stream:
        for step, tier in enumerate(tiers):
            address.async_host_to_device(np.full(64, step, np.int32), stream=device.stream() if step else stream)
            last = go(address, tier)
            reads.append(address.async_device_to_host(stream=device.stream()))
        assert still_running(last)
    assert [set(read.wait(PATIENCE)) for read in reads] == [{step} for step in range(len(tiers))]
    assert (address.location, taken()) == ("host", 0)


def test_a_move_does_not_wait_behind_those_of_other_addresses(device):
    *waiting, free = (DeviceAddress.from_host(ramp(4), device=device) for _ in range(13))
    with held_stream(device) as stream:
        for address in waiting:
            address.async_device_to_host(stream=stream)
            address.offload()
        free.offload().wait(PATIENCE / 6)
        assert free.location == "host" and {address.location for address in waiting} == {"device"}


@both_tiers
def test_free_during_a_pending_move_leaves_nothing(device, taken, tier):
    address = DeviceAddress.from_host(ramp(256), device=device)
    with held_stream(device) as stream:
        address.async_device_to_host(stream=stream)
        task = address.offload(tier)
        address.free()
    task.wait(PATIENCE)
    assert (address.location, taken(), taken(f"offloaded_{tier}")) == ("none", 0, 0)


def test_offload_waits_for_use_but_a_needless_prefetch_does_not(device):
    address = DeviceAddress.from_host(noise(64), device=device)
    with address.use() as pointer:
        address.prefetch().wait(PATIENCE / 6)
        task = address.offload()
        assert still_running(task)
        fill_kernel(device.default_stream, pointer, 9, 64)
    task.wait(PATIENCE)
    assert (address.location, address.read_bytes()) == ("host", b"\x09" * 64)


def test_ptr_after_a_pending_offload_is_valid(device):
    need_pointers(device)
    address = DeviceAddress.from_host(noise(64), device=device)
    with used_elsewhere(address, "r"):
        address.offload()
        pointer = background(lambda: address.ptr)
        assert still_running(pointer)
    fill_kernel(device.default_stream, pointer.result(PATIENCE), 9, 64)
    device.default_stream.synchronize(PATIENCE)
    assert (address.location, address.read_bytes()) == ("device", b"\x09" * 64)


@both_tiers
def test_reads_and_writes_work_in_place_with_no_device_memory(device, taken, tier):
    values = ramp((2, 17, 3, 5))
    address = placed(device, values, tier, dtype="float16", format="NC1HWC0")
    pickled = pickle.dumps(address)
    reserved = settled(device).reserved
    np.testing.assert_array_equal(address.async_device_to_host(dtype="float64").wait(PATIENCE), values)
    address.sync_host_to_device(-values)
    assert address.read_bytes() == tiled(-values.astype(np.float16)).tobytes()
    address.async_host_to_device(2 * values.transpose(0, 2, 3, 1), host_format="NHWC")
    address.write_bytes(np.float16(0.5).tobytes(), offset=2)
    expected = 2 * values
    expected[0, 1, 0, 0] = 0.5
    assert_holds(address, expected)
    assert (address.location, taken(), device.memory_stats().reserved) == (tier, 0, reserved)
    address.prefetch()
    assert_holds(address, expected)
    assert_holds(pickle.loads(pickled), values)


@both_tiers
def test_large_conversions_and_partial_writes_cross_chunks(device, tier):
    values = ramp((3, 19, 160, 161), "float16")
    address = placed(device, np.zeros(tiled(values).shape, np.float16), tier)
    blocked = address.view(values.shape, format="NC1HWC0")
    blocked.sync_host_to_device(values.astype(np.float32))
    np.testing.assert_array_equal(blocked.sync_device_to_host(dtype="float32"), values)
    image = bytearray(tiled(values).tobytes())
    image[2 * MIB - 3 : 2 * MIB + 3] = b"across"
    address.write_bytes(b"across", 2 * MIB - 3)
    assert address.read_bytes(2 * MIB - 2, 4) == b"cros"
    assert address.read_bytes() == image and address.location == tier


@both_tiers
def test_strings_are_rewritten_where_they_lie(device, taken, tier):
    address = placed(device, ["a", "", "naïve"], tier)
    assert address.sync_device_to_host().tolist() == ["a", "", "naïve"]
    address.async_host_to_device(["b" * 5000, "c", ""])
    assert address.sync_device_to_host().tolist() == ["b" * 5000, "c", ""]
    assert (address.location, taken(), taken(f"offloaded_{tier}")) == (tier, 0, address.nbytes)


def use_briefly(address):
    with address.use(mode="r"):
        pass


@both_tiers
@pytest.mark.parametrize("access", [use_briefly, lambda a: a.ptr, lambda a: a.__dlpack__()])
def test_use_ptr_and_exports_bring_the_data_back(device, tier, access):
    if access is not use_briefly:
        need_pointers(device)
    address = placed(device, ramp(100), tier)
    access(address)
    assert address.location == "device"
    assert_holds(address, ramp(100))


@both_tiers
@pytest.mark.parametrize("writer", ["host", "bytes", "use", "ptr"])
def test_a_write_after_a_prefetch_outdates_the_offloaded_copy(device, tier, writer):
    if writer == "ptr":
        need_pointers(device)
    address = placed(device, np.zeros(64, np.uint8), tier)
    address.prefetch()
    if writer == "host":
        address.async_host_to_device(np.repeat(np.uint8([9, 0]), 32))
    elif writer == "bytes":
        address.write_bytes(b"\x09" * 32)
    else:
        with address.use() if writer == "use" else contextlib.nullcontext(address.ptr) as pointer:
            fill_kernel(device.default_stream, pointer, 9, 32)
        device.default_stream.synchronize(PATIENCE)
    address.offload(tier).wait(PATIENCE)
    assert (address.location, address.read_bytes()) == (tier, b"\x09" * 32 + bytes(32))


def test_only_changed_chunks_are_written_again(device, written):
    values = noise(6 * MIB)
    address = placed(device, values, "file")
    assert sum(written) == 6 * MIB
    for tier in ["device", "file", "host", "file", "device"]:
        go(address, tier).wait(PATIENCE)
    assert sum(written) == 6 * MIB
    address.write_bytes(b"new", 3 * MIB)
    address.offload("file").wait(PATIENCE)
    assert sum(written) == 8 * MIB
    assert address.read_bytes() == values[: 3 * MIB].tobytes() + b"new" + values[3 * MIB + 3 :].tobytes()


def test_a_clean_host_copy_is_reused_and_is_only_a_cache(device, taken):
    need_simulator(device)
    address = placed(device, noise(MIB), "host")
    address.prefetch().wait(PATIENCE)
    downloads = driver_calls("cuMemcpyDtoHAsync")
    address.offload().wait(PATIENCE)
    assert driver_calls("cuMemcpyDtoHAsync") == downloads != {"cuMemcpyDtoHAsync": 0}
    address.prefetch().wait(PATIENCE)
    assert taken("offloaded_host") == 0 and taken("pinned") >= MIB
    device.empty_cache()
    assert taken("pinned") == 0
    address.offload()
    assert_holds(address, noise(MIB))


def test_views_and_the_small_tensors_of_a_batch_move_with_their_storage(device):
    whole = DeviceAddress.from_host(ramp(8), device=device)
    part = whole.view((2,), offset=8)
    part.offload("file")
    part.sync_host_to_device([-1, -2])
    assert (whole.location, whole.sync_device_to_host().tolist()) == ("file", [1, 2, -1, -2, 5, 6, 7, 8])
    first, second = devaddr.batch_to_device([ramp(3), -ramp(5)], device).wait(PATIENCE)
    first.offload().wait(PATIENCE)
    assert second.location == "host"
    assert_holds(second, -ramp(5))


def test_exported_and_foreign_memory_is_refused_with_the_reason(device):
    need_pointers(device)
    address = DeviceAddress.from_host(ramp(4), device=device)
    capsule = address.__dlpack__()
    with pytest.raises(StateError, match="exported"):
        address.offload()
    del capsule
    foreign = DeviceAddress.from_pointer(address.ptr, (4,), "float32", device=device, owner=address)
    with pytest.raises(StateError, match="belongs to another library"):
        foreign.offload("file")
    foreign.free()
    address.offload().wait(PATIENCE)
    assert address.location == "host"


def test_the_cuda_array_interface_keeps_an_address_in_place_as_ptr_does(device):
    need_cuda(device)
    address = placed(device, ramp(4), "host")
    assert address.__cuda_array_interface__["data"][0]
    with pytest.raises(OutOfMemoryError, match="ptr was taken"):
        device.set_memory_limit(0)
    address.offload().wait(PATIENCE)
    assert address.location == "host"


@both_tiers
def test_offloaded_weights_are_copied_into_one_slot_with_no_allocation_or_conversion(device, tier, tmp_path):
    values = [sign * ramp((40, 50), "float16") for sign in (1, -1)]
    weights = [placed(device, value, tier, format="FRACTAL_NZ") for value in values]
    slot = DeviceAddress((40, 50), "float16", "FRACTAL_NZ", device=device)
    pointer, before = whereabouts(slot), device.memory_stats()
    for weight, value in zip(weights, values):
        with devaddr.trace(tmp_path / "trace.json"):
            slot.sync_device_to_device(weight)
        assert '"copy"' in (events := (tmp_path / "trace.json").read_text()) and '"kernel"' not in events
        after = device.memory_stats()
        assert (after.allocated, after.peak) == (before.allocated, before.peak)
        assert (whereabouts(slot), weight.location) == (pointer, tier)
        assert_holds(slot, value)


def test_the_host_tier_does_not_round_up_and_the_device_memory_is_free(device, taken):
    need_cuda(device)
    address = placed(device, np.ones(33 * MIB, np.uint8), "host")
    device.empty_cache()
    assert (taken("reserved"), taken("pinned"), address.location) == (0, 33 * MIB, "host")


@needs_proc
def test_resident_memory_follows_the_data(device):
    script = """
        import mmap, time

        def resident():
            time.sleep(0.2 * str(device).startswith("opencl"))  # its driver frees on a thread of its own
            return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE >> 20

        def ones(mib):
            return DeviceAddress.from_host(np.broadcast_to(np.uint8(1), mib << 20))

        ones(1).offload("file").wait()
        start, address = resident(), ones(33)
        address.offload("host").wait()
        device.empty_cache()
        on_host = resident() - start
        address.offload("file").wait()
        in_file = resident() - start
        address = ones(256)
        address.offload().wait(), address.prefetch().wait(), address.free(), device.empty_cache()
        print(on_host, in_file, resident() - start, device.memory_stats().pinned)
    """
    done = run_script(script, device)
    assert done.returncode == 0, done.stderr
    on_host, in_file, at_end, pinned = map(int, done.stdout.split())
    assert on_host < 48 and in_file < on_host - 20 and at_end < 24 and pinned == 0


@pytest.mark.large
def test_more_than_four_gibibytes_go_to_a_file_and_back(device):
    address = DeviceAddress((2**30 + 1,), "float32", device=device)
    address.write_bytes(b"head")
    address.write_bytes(b"tail", 2**32)
    address.offload("file").wait()
    address.prefetch().wait()
    assert (address.read_bytes(0, 8), address.read_bytes(2**32 - 4)) == (b"head\0\0\0\0", b"\0\0\0\0tail")


@needs_proc
def test_tensors_share_one_private_nameless_file_whose_space_is_reused(device, spill):
    addresses = [placed(device, noise(5000, seed), "file") for seed in range(100)]
    (file,) = open_files(spill)
    size = file.stat().st_size
    assert not list(spill.iterdir()) and file.stat().st_mode & 0o077 == 0
    assert not os.get_inheritable(int(file.name))
    for seed in range(0, 100, 2):
        addresses[seed].free()
        addresses[seed] = placed(device, noise(5000, seed), "file")
    assert open_files(spill) == [file] and file.stat().st_size == size
    assert all(addresses.pop().read_bytes() == noise(5000, seed).tobytes() for seed in range(99, -1, -1))
    settled(device)
    assert file.stat().st_size == 0


@needs_proc
def test_an_old_spill_file_lasts_as_long_as_its_data(device, spill):
    address = placed(device, ramp(9), "file")
    device.set_memory_limit()
    assert_holds(address, ramp(9))
    address.free()
    settled(device)
    assert not open_files(spill)


@needs_proc
def test_nothing_is_left_after_kill_9(device, tmp_path):
    script = f"""
import devaddr
devaddr.device({str(device)!r}).set_memory_limit(directory={str(tmp_path)!r})
(address := devaddr.DeviceAddress.from_host([1, 2], device={str(device)!r})).offload("file").wait()
print(address.location, flush=True)
input()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"file\n" and len(open_files(tmp_path, child.pid)) == 1
        child.kill()
    assert child.returncode == -signal.SIGKILL and not list(tmp_path.iterdir())


@needs_proc
def test_the_default_directory_is_not_in_memory(device, spill, monkeypatch):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text() or not os.access("/dev/shm", os.W_OK):
        pytest.skip("needs a tmpfs")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        monkeypatch.setattr(tempfile, "tempdir", in_memory)
        device.set_memory_limit()
        address = placed(device, ramp(9), "file")
        assert not open_files(in_memory) and address.location == "file"


@needs_proc
def test_io_is_direct_until_the_file_system_refuses_it(device, spill, monkeypatch):
    import fcntl

    def is_direct(descriptor):
        return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT)

    try:
        os.close(os.open(spill / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("needs O_DIRECT")
    first = placed(device, noise(4097), "file")
    (file,) = open_files(spill)
    assert_holds(first, noise(4097))
    assert is_direct(int(file.name))
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, *rest: (failing(errno.EINVAL) if is_direct(fd) else pwrite)(fd, *rest))
    assert_holds(placed(device, noise(5 * MIB), "file"), noise(5 * MIB))
    assert_holds(first, noise(4097))


def test_a_full_disk_fails_the_task_and_keeps_the_data(device):
    script = """
        import errno, resource
        values = np.random.default_rng(0).integers(0, 256, 28_824_000, np.uint8)
        address = DeviceAddress.from_host(values)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_001, resource.RLIM_INFINITY))
        for tier in ("device", "host"):
            try:
                address.offload("file").wait()
            except OSError as error:
                print(errno.errorcode[error.errno], address.location, address.read_bytes() == values.tobytes())
            address.offload("host").wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        address.offload("file").wait()
        print(address.location, address.read_bytes() == values.tobytes())
    """
    done = run_script(script, device)
    assert (done.stdout, done.stderr) == ("EFBIG device True\nEFBIG host True\nfile True\n", "")


def test_short_reads_and_writes_are_continued(device, spill, monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:4096], at))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:4096]], at))
    assert_holds(placed(device, noise(20_000), "file"), noise(20_000))


@pytest.mark.parametrize(
    ("pwrite", "cause"),
    [(failing(errno.ENOSPC), "No space left"), (failing(errno.EIO), "Input/output"), (lambda *args: 0, "took none")],
)
def test_a_failed_write_changes_nothing(device, spill, monkeypatch, pwrite, cause):
    values = noise(3 * MIB)
    resident, filed = placed(device, values, "device"), placed(device, values, "file")
    monkeypatch.setattr(os, "pwrite", pwrite)
    for write in (resident.offload("file").wait, lambda: filed.write_bytes(~values), lambda: filed.write_bytes(b"x")):
        with pytest.raises(OSError, match=f"{cause}.*{spill}"):
            write()
    assert (resident.location, filed.location) == ("device", "file")
    assert resident.read_bytes() == filed.read_bytes() == values.tobytes()


@needs_proc
def test_a_failed_offload_gives_its_disk_space_back_without_the_collector(device, spill, monkeypatch):
    address, pwrite = placed(device, noise(7 * MIB), "device"), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: (failing(errno.ENOSPC) if args[2] > 3 * MIB else pwrite)(*args))
    gc.disable()
    try:
        task = address.offload("file")
        with pytest.raises(OSError, match="No space left"):
            task.wait()
        device.empty_cache()
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        assert [os.stat(link).st_size for link in links if str(spill) in os.path.realpath(link)] == [0]
    finally:
        gc.enable()


def test_memory_that_direct_io_cannot_reach_is_copied_first(device, spill, monkeypatch):
    if is_opencl(device):
        pytest.skip("its pinned memory need not start on a page, and is then copied anyway")
    refusals, pwrite = [failing(errno.EFAULT)], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *args: (refusals.pop() if refusals else pwrite)(*args))
    settled(device)  # so that the block starts on a page
    assert_holds(placed(device, noise(MIB), "file"), noise(MIB))


def test_a_failed_read_leaves_the_data_in_its_file(device, taken, monkeypatch):
    address = placed(device, noise(3 * MIB), "file")
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing(errno.EIO))
        for tier in ("device", "host"):
            with pytest.raises(OSError, match="Input/output"):
                go(address, tier).wait(PATIENCE)
            assert (address.location, taken(), taken("offloaded_host")) == ("file", 0, 0)
    address.prefetch()
    assert_holds(address, noise(3 * MIB))


@needs_proc
@pytest.mark.parametrize(("damage", "message"), [(flip_byte, "corrupt"), (os.truncate, "truncated")])
def test_a_damaged_spill_file_raises_until_the_address_is_written(device, spill, taken, damage, message):
    address = placed(device, noise(5 * MIB), "file")
    damage(*open_files(spill), 1001)
    for read in (address.read_bytes, address.prefetch().wait, address.offload().wait, address.use().__enter__):
        with pytest.raises(FileFormatError, match=message):
            read()
    assert (address.location, taken()) == ("file", 0)
    address.sync_host_to_device(noise(5 * MIB))
    assert_holds(address, noise(5 * MIB))


@pytest.mark.parametrize("spills", [True, False])
def test_without_pinned_memory_an_offload_goes_to_a_file_or_fails(device, spill, spills):
    need_simulator(device)
    device.set_memory_limit(spill=spills)
    settled(device)
    address = DeviceAddress.from_host(noise(MIB), device=device)
    for call in (1, 2):  # the allocator tries again, once it has emptied its cache
        libcuda().cudasimFail(b"cuMemHostAlloc", call, 2)
    with contextlib.nullcontext() if spills else pytest.raises(OutOfMemoryError, match="to the host"):
        address.offload().wait(PATIENCE)
    assert address.location == ("file" if spills else "device")
    assert_holds(address, noise(MIB))


@both_tiers
def test_a_failed_device_copy_keeps_the_old_copy(device, taken, tier):
    need_simulator(device)
    address = DeviceAddress.from_host(noise(MIB), device=device)
    for call, here, there in [(b"cuMemcpyDtoHAsync", "device", tier), (b"cuMemcpyHtoDAsync", tier, "device")]:
        libcuda().cudasimFail(call, 1, 1)
        with pytest.raises(devaddr.DeviceError, match="INVALID_VALUE"):
            go(address, there).wait(PATIENCE)
        assert (address.location, taken()) == (here, MIB * (here == "device"))
        go(address, there).wait(PATIENCE)
    assert_holds(address, noise(MIB))


def test_a_forked_child_leaves_the_parents_file_alone(device):
    if device != "cpu":
        pytest.skip("drivers do not survive a fork")
    script = """
        import os
        address = DeviceAddress.from_host([1, 2, 3])
        address.offload("file").wait()
        if not os.fork():
            address.sync_host_to_device(address.sync_device_to_host() * 2)
            device.empty_cache()
        else:
            os.wait()
        print(address.sync_device_to_host())
    """
    assert run_script(script, device).stdout == "[2 4 6]\n[1 2 3]\n"


def test_offloaded_strings_survive_a_write_that_fails(device, spill, monkeypatch):
    address = DeviceAddress.from_host(["keep", "me"], device=device)
    address.offload("file").wait()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(OSError, match="No space"):
        address.async_host_to_device(["new", "text"]).wait()
    assert address.sync_device_to_host().tolist() == ["keep", "me"]


def test_an_offload_does_not_invalidate_the_pointer_of_a_neighbour(device):
    need_pointers(device)
    first, second = devaddr.batch_to_device([np.ones(3), np.ones(3)], device).wait()
    assert first.ptr
    with pytest.raises(StateError, match="ptr was taken"):
        second.offload()
    first.free()
    second.offload().wait()
    assert second.location == "host"
