"""String tensors."""

import copy
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import background, held_stream, places, settled

import devaddr
from devaddr import DeviceAddress

TEXTS = ["", "a\0b", "ends in NUL\0", "日本語 🙂"]


def image(texts):
    heads, bodies = b"", b""
    for text in texts:
        heads += struct.pack("<qq", 16 * len(texts) + len(bodies), len(text.encode()))
        bodies += text.encode() + b"\0"
    return heads + bodies


def read(address):
    return address.sync_device_to_host().tolist()


@settings(max_examples=30)
@given(texts=st.lists(st.text()))
def test_any_unicode_lies_as_heads_and_bodies(device, texts):
    address = DeviceAddress((len(texts),), "string", device=device)
    address.async_host_to_device(texts)
    assert address.read_bytes() == image(texts) and address.nbytes == len(image(texts))
    assert address.async_device_to_host().wait().tolist() == texts


@pytest.mark.parametrize("dtype", [object, np.dtypes.StringDType()])
def test_strings_keep_their_logical_order_and_shape(device, dtype):
    array = np.array(TEXTS, dtype).reshape(2, 2).T
    address, out = DeviceAddress.from_host(array, device=device), np.empty((2, 2), dtype)
    assert address.sync_device_to_host(out) is out and out.tolist() == array.tolist()
    assert read(DeviceAddress.from_host("alone\0", device=device)) == "alone\0"


def test_an_unwritten_tensor_holds_empty_strings(device):
    address = DeviceAddress((2,), "string", device=device)
    assert read(address) == read(copy.copy(address)) == read(pickle.loads(pickle.dumps(address))) == ["", ""]


def test_a_pending_read_keeps_the_old_strings_when_the_size_changes(device):
    before = settled(device).allocated
    address = DeviceAddress.from_host(["short"], device=device)
    with held_stream(device) as stream:
        old = address.async_device_to_host(stream=stream)
        address.async_host_to_device(["long" * 1000], stream=stream)
        new = address.async_device_to_host(stream=device.stream())
        address.sync_host_to_device(["last"])
    assert [old.wait().tolist(), new.wait().tolist(), read(address)] == [["short"], ["long" * 1000], ["last"]]
    address.free()
    assert device.memory_stats().allocated == before


def test_strings_are_copied_between_devices_and_pickled(device):
    address = DeviceAddress.from_host(TEXTS, device=device)
    address.sync_device_to_device(address)
    for place in places(device):
        twin = DeviceAddress((4,), "string", device=place)
        twin.async_device_to_device(address)
        assert read(twin) == read(address.to(place)) == TEXTS
    assert read(pickle.loads(pickle.dumps(address))) == read(copy.deepcopy(address)) == TEXTS


def test_what_strings_cannot_do_is_refused_and_changes_nothing(device):
    address = DeviceAddress.from_host(["a", "b"], device=device)
    for error, call in [
        (devaddr.DTypeError, lambda: address.sync_host_to_device([1, 2])),
        (devaddr.DTypeError, lambda: address.sync_host_to_device([b"a", b"b"])),
        (devaddr.DTypeError, lambda: address.sync_host_to_device(np.array(["a", None]))),
        (devaddr.DTypeError, lambda: address.sync_host_to_device(np.array(["a", "\ud800"]))),
        (devaddr.DTypeError, lambda: address.sync_host_to_device(["a", "\ud800"])),
        (devaddr.ShapeError, lambda: address.sync_host_to_device(["a"])),
        (devaddr.DTypeError, lambda: address.sync_device_to_host(np.empty(2, "U1"))),
        (devaddr.DTypeError, lambda: address.to(dtype="uint8")),
        (devaddr.DTypeError, lambda: address.view((2,), "uint8")),
        (devaddr.DTypeError, lambda: DeviceAddress((2,), "int8", device=device).sync_host_to_device(["1", "2"])),
        (devaddr.FormatError, lambda: DeviceAddress((1, 2, 3, 4), "string", "NHWC", device=device)),
        (BufferError, address.__dlpack__),
    ]:
        with pytest.raises(error):
            call()
    assert read(address) == ["a", "b"]


@pytest.mark.parametrize(("offset", "data"), [(0, b"\xff" * 8), (8, b"\x7f"), (16, b"\xff")])
def test_corrupt_bytes_raise(device, offset, data):
    address = DeviceAddress.from_host(["abc"], device=device)
    address.write_bytes(data, offset)
    with pytest.raises(devaddr.StateError, match="corrupt"):
        address.sync_device_to_host()


def test_a_reader_and_a_writer_share_strings(device):
    address = DeviceAddress.from_host(["0"], device=device)
    writing = background(lambda: [address.sync_host_to_device([str(n) * n]) for n in range(1, 300)])
    seen = []
    while not writing.done():
        seen += read(address)
    writing.result()
    assert set(seen) <= {"0", *(str(n) * n for n in range(1, 300))} and read(address) == ["299" * 299]
