"""What the runtime builds on a backend, tried through the public API and compared with the `cpu` device."""

from __future__ import annotations

import gc
import os
import tempfile

import numpy as np

from devaddr.address import DeviceAddress
from devaddr.dtypes import Array
from devaddr.dumps import load_dump
from devaddr.errors import FormatError, ShapeError
from devaddr.layout import catalogue
from devaddr.testing.rig import MIB, Rig, require, same


def _values(rig: Rig, *shape: int) -> Array:
    """Floats that float16 holds exactly."""
    return rig.random.integers(-2000, 2000, shape).astype(np.float32)


def formats(rig: Rig) -> None:
    """Every format, the backend's own included, and strings have the same bytes as on `cpu`."""
    for format in catalogue.formats():
        for shape in ((18, 3, 3, 5), (2, 18, 2, 3, 3), (18, 1, 3, 3), (19, 21), (19,), (2, 3, 4)):
            values = _values(rig, *shape)
            try:
                reference = DeviceAddress.from_host(values, "float16", format, device="cpu")
            except (FormatError, ShapeError):
                continue
            plain = DeviceAddress.from_host(values, device=rig.device)
            for how, address in {
                "uploaded": DeviceAddress.from_host(values, "float16", format, device=rig.device),
                "converted": plain.to(dtype="float16", format=format),
                "copied from cpu": reference.to(rig.device),
            }.items():
                same(address.read_bytes(), reference.read_bytes(), f"{shape} {how} as {format}")
            plain.sync_device_to_device(address)
            same(plain.sync_device_to_host(), values, f"{shape} back from {format}")
            break
    texts = [DeviceAddress.from_host(["", "été", "x" * 300], device=device) for device in (rig.device, "cpu")]
    same(texts[0].read_bytes(), texts[1].read_bytes(), "strings")


def views(rig: Rig) -> None:
    """Slices with gaps, reversed and broadcast axes, and indexed copies write their own elements and no others."""
    for dtype in ("float32", "int4"):
        values = rig.random.integers(-8, 8, (2, 7, 19, 5)).astype(np.int8)
        expected, source = values[0].copy(), DeviceAddress.from_host(values[1], dtype, device=rig.device)
        address = DeviceAddress.from_host(expected, dtype, device=rig.device)
        for to, of in (np.s_[:, 1::2], np.s_[::-1, :9, ::-1]), (np.s_[2:5, :, 3], np.s_[0, :, 0]):
            address[to], expected[to] = source[of], values[1][of]
        address.index_copy(source, dst_index=[18, 3, 4], src_index=[0, 11, 0], axis=1)
        expected[:, [18, 3, 4]] = values[1][:, [0, 11, 0]]
        same(address.sync_device_to_host().astype(np.int8), expected, f"{dtype} after writes through views")


def ordering(rig: Rig) -> None:
    """Operations on one address take effect in the order of the calls, whatever their streams."""
    streams, shape = [rig.device.stream() for _ in range(3)], (1, 19, 16, 16)
    first = DeviceAddress(shape, "float32", device=rig.device)
    second = DeviceAddress(shape, "float16", "NC1HWC0", device=rig.device)
    reads = []
    for _ in range(12):
        values, (a, b, c) = _values(rig, *shape), rig.random.permutation(3)
        first.async_host_to_device(values, stream=streams[a])
        second.async_device_to_device(first, stream=streams[b])
        reads.append((second.async_device_to_host(stream=streams[c]), values))
    for task, values in reads:
        same(task.wait(), values.astype(np.float16), "a write, a copy and a read on three streams")


def offload(rig: Rig) -> None:
    """An address of several windows comes back unchanged from the host and from a file."""
    data = rig.random_bytes(5 * MIB + 3)
    address = DeviceAddress.from_host(data, device=rig.device)
    for tier in ("host", "file"):
        address.offload(tier).wait()
        require(address.location == tier, f"the address is at {address.location!r} after offload({tier!r})")
        address.prefetch().wait()
        same(address.sync_device_to_host(), data, f"back from the {tier}")


def dumps(rig: Rig) -> None:
    """A dump holds the logical values, and loads to the same device bytes."""
    values = _values(rig, 2, 19, 3, 5)
    address = DeviceAddress.from_host(values, "float16", "NC1HWC0", device=rig.device)
    with tempfile.TemporaryDirectory() as folder:
        path = address.dump(os.path.join(folder, "tensor"))
        same(np.load(path), values.astype(np.float16), "the dump, as NumPy reads it")
        same(load_dump(path, device=rig.device).read_bytes(), address.read_bytes(), "the dump, loaded")


def pools(rig: Rig) -> None:
    """Recycled memory reads as zeros, and the caches can be emptied."""

    def at_rest() -> tuple[int, int]:
        rig.device.synchronize()
        gc.collect()
        rig.device.empty_cache()
        stats = rig.device.memory_stats()
        return stats.allocated, stats.reserved

    before = at_rest()
    for nbytes in (300, MIB + 1):
        DeviceAddress.from_host(rig.random_bytes(nbytes), device=rig.device).free()
        with DeviceAddress((nbytes,), "uint8", device=rig.device) as address:
            address.write_bytes(b"\1")
            same(address.read_bytes(), b"\1" + bytes(nbytes - 1), "a new address on recycled memory")
    require((after := at_rest()) <= before, f"(allocated, reserved) went from {before} to {after}")
