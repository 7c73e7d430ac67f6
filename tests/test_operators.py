"""What a framework calls for each operator: `empty` and `devaddr.use`, and what they cost in driver calls."""

import re

import numpy as np
import pytest
from support import (
    MIB,
    PATIENCE,
    assert_holds,
    background,
    copy_kernel,
    driver_calls,
    fill_kernel,
    held_stream,
    is_cuda,
    need_pointers,
    need_simulator,
    places,
    ramp,
    settled,
    still_running,
    used_elsewhere,
)

import devaddr
from devaddr import DeviceAddress

X = ramp((4, 16))


def copied(x, stream):
    """An operator."""
    out = DeviceAddress.empty(x.shape, x.dtype, device=x.device)
    with devaddr.use(stream, reads=(x,), writes=(out,)) as (source, result):
        copy_kernel(stream, result, source, x.nbytes)
    return out


def leave_garbage(device, nbytes):
    DeviceAddress.from_host(np.full(nbytes, 0xAB, "uint8"), device=device).free()


def test_a_chain_of_operators_over_several_streams_needs_no_wait(device):
    streams, x = [device.stream() for _ in range(3)], DeviceAddress.empty(X.shape, X.dtype, device=device)
    x.async_host_to_device(X, stream=streams[0])
    for step in range(30):
        x = copied(x, streams[step // 2 % 3])
        DeviceAddress.empty(X.shape, X.dtype, device=device).async_host_to_device(-X, stream=streams[step % 3])
    assert_holds(x, X)


def test_use_yields_the_pointers_of_reads_and_then_of_writes(device):
    need_pointers(device)
    a, b, c = (DeviceAddress.from_host(X, device=device) for _ in range(3))
    with devaddr.use(reads=iter([b, a, a.view(4, offset=16)]), writes=[c, a]) as pointers:
        assert pointers == (b.ptr, a.ptr, a.ptr + 16, c.ptr, a.ptr)
    with devaddr.use(device.stream()) as pointers:
        assert pointers == ()


def test_use_orders_like_the_use_of_each_address(device):
    read, written = (DeviceAddress.from_host(X, device=device) for _ in range(2))

    def operator():
        with devaddr.use(reads=[read], writes=[written]):
            pass

    for address, mode, waits in ((read, "r", False), (read, "w", True), (written, "r", True)):
        with used_elsewhere(address, mode):
            future = background(operator)
            assert still_running(future) if waits else future.result(PATIENCE) is None
        future.result(PATIENCE)


def test_use_keeps_all_its_addresses_on_the_device_or_refuses(device):
    a, b, c = (DeviceAddress.from_host(np.full(MIB, value, "uint8"), device=device) for value in (1, 2, 3))
    try:
        device.set_memory_limit(settled(device).allocated - MIB)
        with devaddr.use(reads=[a], writes=[b]):
            assert (a.location, b.location, c.location) == ("device", "device", "host")
        with pytest.raises(devaddr.OutOfMemoryError), devaddr.use(reads=[a, b, c]):
            pass
        c.prefetch().wait(PATIENCE)
    finally:
        device.set_memory_limit()
    assert [np.asarray(each).max() for each in (a, b, c)] == [1, 2, 3]


def test_use_names_a_bad_argument_and_holds_nothing(device):
    good, freed = (DeviceAddress.from_host(X, device=device) for _ in range(2))
    freed.free()
    cases = [(good, devaddr.ArgumentError, "reads=(x,)"), ([X], devaddr.ArgumentError, "addresses")]
    cases += [([good, freed], devaddr.StateError, "freed")]
    cases += [([good.to(other)], devaddr.DeviceError, str(other)) for other in places(device)[1:]]
    for reads, error, words in cases:
        with pytest.raises(error, match=re.escape(words)), devaddr.use(reads=reads, writes=[good]):
            pass
    background(assert_holds, good, X).result(PATIENCE)


def test_read_only_memory_is_refused_among_the_writes():
    address = DeviceAddress.from_dlpack(np.frombuffer(bytes(4), "uint8"))
    with (
        devaddr.use(reads=[address]),
        pytest.raises(devaddr.StateError, match="read-only"),
        devaddr.use(writes=[address]),
    ):
        pass


@pytest.mark.parametrize("nbytes", [256, MIB])
def test_the_constructor_gives_zeros_to_a_kernel_that_writes_a_part(device, nbytes):
    stream = device.stream()
    leave_garbage(device, nbytes)
    address = DeviceAddress(nbytes, "uint8", device=device)
    with devaddr.use(stream, writes=[address]) as (pointer,):
        fill_kernel(stream, pointer, 7, 4)
    assert address.read_bytes() == b"\7" * 4 + bytes(nbytes - 4)


def test_empty_fills_nothing(device):
    settled(device)
    leave_garbage(device, 3 * MIB)
    with (address := DeviceAddress.empty(3 * MIB, "uint8", device=device)).use(mode="w"):
        pass
    assert address.read_bytes(MIB, 2) == b"\xab\xab"


@pytest.mark.parametrize(
    ("shape", "dtype", "format", "padding"),
    [((1, 3, 1, 1), "uint8", "NC1HWC0", slice(3, None)), ((3, 5), "int8", "FRACTAL_NZ", slice(96, None))],
)
def test_the_padding_of_empty_is_zero(device, shape, dtype, format, padding):
    leave_garbage(device, 4096)
    with (address := DeviceAddress.empty(shape, dtype, format, device=device)).use(mode="w"):
        pass
    assert set(address.read_bytes()[padding]) == {0}


def test_empty_takes_the_constructors_arguments(device):
    class Named(DeviceAddress):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.label = self.name

    for address in (
        Named.empty([2], "fp16", "ND", device=device, name="x"),
        Named.from_host([1, 2], "fp16", "ND", device=device, name="x"),
    ):
        assert (address.shape, address.dtype, address.format, address.label) == ((2,), "float16", "ND", "x")
    assert DeviceAddress.empty(2, "string", device=device).sync_device_to_host().tolist() == ["", ""]
    with pytest.raises(devaddr.ShapeError, match="negative"):
        DeviceAddress.empty((-1, -1), "float32")


def all_driver_calls():
    from cuda.bindings import driver

    return sum(driver_calls(*(name for name in dir(driver) if re.match("cu[A-Z]", name))).values())


def driver_calls_of(call):
    call()
    before = all_driver_calls()
    call()
    return all_driver_calls() - before


def test_an_operator_makes_no_driver_call(device):
    need_simulator(device)
    a, b, stream = DeviceAddress.from_host(X, device=device), DeviceAddress.from_host(X, device=device), device.stream()

    def operators():
        for _ in range(100):
            with devaddr.use(stream, reads=(a, b), writes=(DeviceAddress.empty(a.shape, a.dtype, device=device),)):
                assert stream.handle
            with a.use(stream, "r"), b.use(stream, "rw"):
                pass

    assert driver_calls_of(operators) == 0


def test_a_small_blocking_upload_makes_at_most_8_driver_calls(device):
    need_simulator(device)
    address = DeviceAddress(X.shape, X.dtype, device=device)
    assert 0 < driver_calls_of(lambda: address.sync_host_to_device(X)) <= 8


def test_copies_on_one_stream_record_no_event(device):
    need_simulator(device)
    a, b, stream = (
        DeviceAddress.from_host(X, device=device),
        DeviceAddress.from_host(-X, device=device),
        device.stream(),
    )
    before = driver_calls("cuEventRecord")
    for _ in range(20):
        b.async_device_to_device(copied(a, stream), stream=stream)
    assert driver_calls("cuEventRecord") == before
    assert_holds(b, X)


def test_outputs_that_are_dropped_on_a_busy_stream_take_two_blocks(device):
    x = DeviceAddress.from_host(np.ones(MIB, "uint8"), device=device)
    before, stream = settled(device).reserved, device.stream()
    x, spare = copied(x, stream), copied(x, stream)
    device.synchronize(PATIENCE)
    del spare
    with held_stream(device, in_driver=True) if is_cuda(device) else held_stream(device) as busy:
        for _ in range(100):
            x = copied(x, busy if is_cuda(device) else stream)
        assert device.memory_stats().reserved <= before + 2 * MIB
    assert np.asarray(x).all()


def test_a_part_of_an_empty_that_was_never_written_does_not_change_between_reads(device):
    stream, old = device.stream(), DeviceAddress.empty(256, "uint8", device=device)
    with old.use(stream, "w") as pointer:
        fill_kernel(stream, pointer, 7, 256)
    del old
    cache = DeviceAddress.empty(256, "uint8", device=device)
    with cache[:64].use(stream, "w") as pointer:
        fill_kernel(stream, pointer, 1, 64)
    first = cache.read_bytes(128)
    stream.synchronize(PATIENCE)
    assert cache.read_bytes() == b"\1" * 64 + cache.read_bytes(64, 64) + first


def test_use_also_decorates_a_function(device):
    address = DeviceAddress(4, "uint8", device=device)

    @address.use()
    def is_held():
        return still_running(background(address.read_bytes))

    assert is_held() and is_held() and address.read_bytes() == bytes(4)
    with pytest.raises(TypeError):
        address.use().__exit__()
