"""Wrapped pointers, views, `free`, pickles and copies."""

import copy
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import (
    assert_holds,
    eventually,
    held_stream,
    need_cuda,
    need_pointers,
    places,
    ramp,
    run_script,
    settled,
    tiled,
)

import devaddr
from devaddr import DeviceAddress

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def owner(device):
    """Sixteen bytes that stand for another library's memory."""
    return DeviceAddress.from_host(np.int32([1, 2, 3, 4]), device=device)


def test_a_wrapped_pointer_shares_memory_and_keeps_its_owner(device):
    need_pointers(device)
    owner = DeviceAddress.from_host(np.int32([1, 2, 3, 4]), device=device)
    alive = weakref.ref(owner)
    wrapped = DeviceAddress.from_pointer(owner.ptr + 4, (2,), "int32", device=device, owner=owner)
    del owner
    wrapped.sync_host_to_device(wrapped.sync_device_to_host() * 10)
    assert_holds(alive(), [1, 20, 30, 4])
    wrapped.free()
    assert alive() is None


@pytest.mark.parametrize("freed", [False, True])
def test_the_deleter_runs_once_after_the_last_view_and_the_last_copy(device, owner, freed):
    need_pointers(device)
    deleted = []
    wrapped = DeviceAddress.from_pointer(owner.ptr, (4,), "int32", device=device, deleter=deleted.append)
    view = wrapped.view((2,), offset=8)
    with held_stream(device) as stream:
        read = view.async_device_to_host(stream=stream)
        if freed:
            for address in (wrapped, wrapped, view, view):
                address.free()
        else:
            wrapped = view = None
        assert not deleted
    assert read.wait().tolist() == [3, 4]
    assert eventually(lambda: deleted)
    del wrapped, view
    assert deleted == [owner.ptr]


def test_a_deleter_may_call_devaddr_and_its_error_is_logged(device, owner, caplog):
    need_pointers(device)

    def deleter(_):
        raise KeyError(owner.sync_device_to_host().tolist())

    DeviceAddress.from_pointer(owner.ptr, (4,), "int32", device=device, deleter=deleter).free()
    assert "a deleter failed: [1, 2, 3, 4]" in caplog.text


def test_a_deleter_may_wait_for_the_stream_whose_copy_let_it_run(device, owner):
    need_pointers(device)
    deleted = []

    def deleter(_):
        device.synchronize(5)
        deleted.append(True)

    with held_stream(device) as stream:
        wrapped = DeviceAddress.from_pointer(owner.ptr, (4,), "int32", device=device, deleter=deleter)
        wrapped.async_device_to_host(stream=stream)
        wrapped.free()
    assert eventually(lambda: deleted)


def test_a_refused_pointer_stays_the_callers(device, owner):
    need_pointers(device)
    deleted = []
    for error, pointer, options in [
        (devaddr.ArgumentError, 0, {}),
        (devaddr.ArgumentError, 1.5, {}),
        (devaddr.ShapeError, owner.ptr + 1, {}),
        (devaddr.ShapeError, owner.ptr, {"nbytes": 15}),
    ]:
        with pytest.raises(error):
            DeviceAddress.from_pointer(pointer, (4,), "int32", device=device, deleter=deleted.append, **options)
    assert not deleted


def test_a_cuda_pointer_must_be_on_its_device_and_large_enough(device, owner):
    need_cuda(device)
    for host in (np.zeros(4, np.int32), device.pinned_empty((4,), "int32")):
        with pytest.raises(devaddr.DeviceError, match="not CUDA device memory"):
            DeviceAddress.from_pointer(host.ctypes.data, (4,), "int32", device=device)
    with pytest.raises(devaddr.ShapeError, match="its allocation has"):
        DeviceAddress.from_pointer(owner.ptr, (1 << 40,), "int32", device=device)
    for other in places(device)[2:]:
        with pytest.raises(devaddr.DeviceError, match=f"is on {device}, not on {other}"):
            DeviceAddress.from_pointer(owner.ptr, (4,), "int32", device=other)


def test_a_view_shares_bytes_and_outlives_its_base(device):
    before = settled(device).allocated
    base = DeviceAddress.from_host(np.int32([1, 2, 3, 4]), device=device)
    view = base.view((3,), offset=4).view((2, 2), "int16", offset=4)
    view.sync_host_to_device(np.int16([[7, 0], [0, 1]]))
    assert_holds(base, [1, 2, 7, 65536])
    base.free()
    assert_holds(view, [[7, 0], [0, 1]])
    view.free()
    assert device.memory_stats().allocated == before


@pytest.mark.parametrize(("shape", "offset"), [((5,), 0), ((4,), 4), ((1,), 2), ((1,), -4), ((0,), 20)])
def test_a_view_must_be_aligned_and_in_bounds(owner, shape, offset):
    with pytest.raises(devaddr.ShapeError):
        owner.view(shape, offset=offset)


@pytest.mark.parametrize(("to", "source"), [(0, 3), (3, 0), (3, 3)])
def test_overlapping_views_copy_as_if_through_a_temporary(device, to, source):
    values = np.arange(50_003, dtype=np.float32)
    base = DeviceAddress.from_host(values, device=device)
    dst, src = (base.view((50_000,), offset=4 * start) for start in (to, source))
    for copy_from in (dst.sync_device_to_device, dst.async_device_to_device):
        copy_from(src)
        values[to : to + 50_000] = values[source : source + 50_000].copy()
        assert_holds(base, values)


def test_a_view_can_be_transposed_onto_itself(device):
    values = ramp((2, 5, 3, 2))
    base = DeviceAddress.from_host(values, device=device)
    base.view(values.shape, format="NHWC").async_device_to_device(base)
    assert base.read_bytes() == values.transpose(0, 2, 3, 1).tobytes()


def test_every_use_after_free_raises(device, owner):
    other = DeviceAddress((4,), "int32", device=device)
    with owner:
        pass
    for use in [
        lambda: owner.ptr,
        lambda: owner.async_host_to_device([1, 2, 3, 4]),
        lambda: other.async_device_to_device(owner),
        lambda: owner.view((1,)),
        lambda: pickle.dumps(owner),
        lambda: copy.deepcopy(owner),
        lambda: devaddr.batch_to_host([owner]),
        owner.async_device_to_host,
        owner.use,
        owner.__dlpack__,
    ]:
        with pytest.raises(devaddr.StateError, match="freed"):
            use()
    assert owner.location == "none" and "freed" in repr(owner)


CLONES = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy, "copy": copy.copy}


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int4"])
def test_a_clone_has_the_same_description_and_bytes_in_memory_of_its_own(device, clone, dtype):
    values, format = ramp((1, 3, 2, 2), "int8") % 7, devaddr.Format("NC1HWC0", c0=8)
    address = DeviceAddress(values.shape, dtype, format, device=device, name="x")
    address.async_host_to_device(values.astype(address.dtype))
    twin = CLONES[clone](address)
    assert repr(twin) == repr(address) and twin.format == format and twin.read_bytes() == address.read_bytes()
    address.write_bytes(bytes(address.nbytes))
    assert_holds(twin, values.astype(address.dtype))


@pytest.mark.parametrize("clone", CLONES)
def test_views_and_empty_and_unwritten_addresses_are_cloned(device, owner, clone):
    assert_holds(CLONES[clone](owner.view((2,), offset=4)), [2, 3])
    assert_holds(CLONES[clone](DeviceAddress((2,), "int8", device=device)), [0, 0])
    assert CLONES[clone](DeviceAddress((0, 2), "int8", device=device)).sync_device_to_host().shape == (0, 2)


def test_a_pickle_of_version_1_still_loads():
    weight, words = pickle.loads((FIXTURES / "pickle-v1.pkl").read_bytes())
    assert (weight.name, weight.format, weight.dtype, weight.device) == ("weight", "NC1HWC0", "float16", "cpu")
    assert weight.read_bytes() == tiled(ramp((1, 3, 2, 2), "float16")).tobytes()
    assert words.sync_device_to_host().tolist() == ["", "a\0b", "日本"]


def restored(address, **changes):
    twin = DeviceAddress.__new__(DeviceAddress)
    twin.__setstate__({**address.__getstate__(), **changes})
    return twin


def test_a_pickle_from_a_missing_device_loads_on_cpu(owner):
    with pytest.warns(RuntimeWarning, match="onto cpu.*cuda:99"):
        twin = restored(owner, device="cuda:99")
    assert twin.device == "cpu"
    assert_holds(twin, [1, 2, 3, 4])


@pytest.mark.parametrize(
    "damage", [{"version": 2}, {"version": None}, {"bytes": b"short"}, {"bytes": None}, {"shape": None}, {"name": 3}]
)
def test_a_damaged_or_newer_pickle_is_refused(owner, damage):
    with pytest.raises(devaddr.FileFormatError, match="upgrade" if damage.get("version") else None):
        restored(owner, **damage)


def test_a_pickle_opens_where_its_format_was_never_registered(tmp_path):
    devaddr.register_format("PICKLED_COLUMNS", "r c -> c r")
    path = tmp_path / "address.pkl"
    path.write_bytes(pickle.dumps(DeviceAddress.from_host([[1, 2], [3, 4]], "int8", "PICKLED_COLUMNS", device="cpu")))
    script = f"import pathlib, pickle; a = pickle.loads(pathlib.Path({str(path)!r}).read_bytes())\n"
    result = run_script(script + "print(np.asarray(a).tolist(), list(a.read_bytes()))", "cpu")
    assert (result.stdout, result.stderr) == ("[[1, 2], [3, 4]] [1, 3, 2, 4]\n", "")
