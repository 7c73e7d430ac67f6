"""What an address holds, and the transfers that read and write it."""

from __future__ import annotations

from typing import Any

import numpy as np

from devaddr import _core, dtypes
from devaddr.dtypes import BYTE, STRING, Array, DTypeLike, Overflow
from devaddr.errors import DTypeError, FormatError, OutOfMemoryError, ShapeError, StateError
from devaddr.layout.format import PLAIN, FormatLike, as_format, rounds
from devaddr.layout.layout import Layout, byte_layout, device_layout
from devaddr.runtime.finalizers import finalize
from devaddr.runtime.guard import guarded
from devaddr.runtime.job import run_now
from devaddr.runtime.memory import Tensor
from devaddr.runtime.storage import Region, Storage
from devaddr.runtime.stream import Stream
from devaddr.runtime.task import Task
from devaddr.runtime.threads import LOCK
from devaddr.transfer import host, strings
from devaddr.transfer.exchange import check_aligned
from devaddr.transfer.hold import Hold
from devaddr.transfer.jobs import Transfer, transfer_now
from devaddr.transfer.snapshot import SnapshotUpload


class Contents:
    __slots__ = ("device", "layout", "nbytes", "region")

    def __init__(self, storage: Storage, offset: int, layout: Layout) -> None:
        self.device, self.layout, self.nbytes = storage.device, layout, layout.nbytes
        self.region: Region | None = Region(storage, offset, layout)

    def live(self) -> Region:
        if (region := self.region) is None:
            raise StateError("the address was freed")
        return region

    def free(self) -> None:
        finalize(self._free)

    def _free(self) -> None:
        with LOCK:
            region, self.region = self.region, None
            if region is None:
                return
            if region.storage.known_pointers:
                region.storage.known_pointers.discard(region.span)
                region.storage.refile()
        region.storage.drop()

    @guarded
    def view(self, offset: int, layout: Layout) -> Contents:
        storage, start, _ = self._part(offset, layout.nbytes)
        check_aligned(start + storage.misalignment, layout, f"offset={offset}")
        storage.share()
        storage.exposed = True
        return Contents(storage, start, layout)

    def write(self, array: Array, format: FormatLike | None, overflow: Overflow) -> None:
        layout = self.layout
        transfer_now(self.live(), host.tensor(array, layout.shape, format, layout.dtype, "the host array"), overflow)

    @guarded
    def write_later(
        self, array: Array, format: FormatLike | None, overflow: Overflow, stream: Stream, hold: bool
    ) -> Task[None]:
        source = host.tensor(array, self.layout.shape, format, self.layout.dtype, "the host array")
        if not hold:
            return SnapshotUpload(self.live(), source, overflow).submit(stream)
        job = Transfer(self.live(), source, overflow)
        job.held.append(Hold(array))
        return job.submit(stream)

    def read(self, out: Any, dtype: DTypeLike, format: FormatLike | None, overflow: Overflow) -> Array:
        region = self.live()
        result, target = self._target(out, dtype, format)
        transfer_now(target, region, overflow, fresh=out is None)
        return result

    def read_later(
        self, out: Any, dtype: DTypeLike, format: FormatLike | None, overflow: Overflow, stream: Stream
    ) -> Task[Array]:
        region = self.live()
        result, target = self._target(out, dtype, format)
        return Transfer(target, region, overflow, lambda: result, fresh=out is None).submit(stream)

    def copy(self, src: Contents, overflow: Overflow) -> None:
        transfer_now(self.live(), self._matching(src), overflow)

    def copy_later(self, src: Contents, overflow: Overflow, stream: Stream) -> Task[None]:
        return Transfer(self.live(), self._matching(src), overflow).submit(stream)

    def write_bytes(self, data: Array, offset: int) -> None:
        part = self._part(offset, data.size)
        part.storage.exposed = True
        transfer_now(part, _raw(data), "ignore")

    def read_bytes(self, offset: int, nbytes: int | None) -> bytes:
        part = self._part(offset, nbytes)
        try:
            data = _core.new_bytes(part.layout.nbytes)
        except (MemoryError, OverflowError):
            raise OutOfMemoryError(f"no host memory for a result of {part.layout.nbytes} bytes") from None
        transfer_now(_raw(np.frombuffer(data, np.uint8)), part, "ignore")
        return data

    def _part(self, offset: int, nbytes: int | None) -> Region:
        storage, start, layout = self.live()
        nbytes = max(layout.nbytes - offset, 0) if nbytes is None else nbytes
        if offset + nbytes > layout.nbytes:
            raise ShapeError(f"{nbytes} bytes at offset {offset} pass the end of the address's {layout.nbytes} bytes")
        return Region(storage, start + offset, byte_layout(nbytes))

    def _target(self, out: Any, dtype: DTypeLike, format: FormatLike | None) -> tuple[Array, Tensor]:
        shape, own = self.layout.shape, self.layout.dtype
        if out is None:
            wanted = own if dtype is None else dtypes.resolve(dtype)
            dtypes.check_cast(own, wanted)
            out = array = host.empty(
                shape if format is None else rounds(as_format(format), shape, own)[-1].result, wanted
            )
        else:
            array = host.as_out(out, dtype)
        return out, host.tensor(array, shape, format, own, "out")

    def _matching(self, src: Contents) -> Region:
        region, shape = src.live(), self.layout.shape
        dtypes.check_cast(src.layout.dtype, self.layout.dtype)
        if src.layout.shape == shape:
            return region
        if not host.both_scalars(src.layout.shape, shape):
            raise ShapeError(f"src has shape {src.layout.shape}, expected {shape}; nothing is broadcast or reshaped")
        # In every format, the only element comes first.
        return (
            region._replace(layout=device_layout(shape, src.layout.dtype, PLAIN))
            if self.layout.dtype is not STRING
            else region
        )


class StringContents(Contents):
    """Each write takes new storage of the size it needs. Earlier reads keep the old one."""

    __slots__ = ()

    def __init__(self, storage: Storage, offset: int, layout: Layout) -> None:
        _check_plain(layout, layout.format)
        super().__init__(storage, offset, byte_layout(storage.nbytes))
        self.layout = layout

    def write(self, array: Array, format: FormatLike | None, overflow: Overflow) -> None:
        self._replace(self._encode(array, format), overflow, None)

    def write_later(
        self, array: Array, format: FormatLike | None, overflow: Overflow, stream: Stream, hold: bool
    ) -> Task[None]:
        return self._replace(self._encode(array, format), overflow, stream)  # type: ignore[no-any-return]

    def read(self, out: Any, dtype: DTypeLike, format: FormatLike | None, overflow: Overflow) -> Array:
        return run_now(self._reader(out, dtype, format, overflow)).result  # type: ignore[no-any-return]

    def read_later(
        self, out: Any, dtype: DTypeLike, format: FormatLike | None, overflow: Overflow, stream: Stream
    ) -> Task[Array]:
        return self._reader(out, dtype, format, overflow).submit(stream)

    def copy(self, src: Contents, overflow: Overflow) -> None:
        self._replace(self._matching(src), overflow, None)

    def copy_later(self, src: Contents, overflow: Overflow, stream: Stream) -> Task[None]:
        return self._replace(self._matching(src), overflow, stream)  # type: ignore[no-any-return]

    def _encode(self, array: Array, format: FormatLike | None) -> Tensor:
        _check_plain(self.layout, format)
        self._check_shape(array, "the host array")
        return _raw(strings.encode(array))

    def _check_shape(self, array: Array, role: str) -> None:
        if array.shape != self.layout.shape and not host.both_scalars(array.shape, self.layout.shape):
            raise ShapeError(f"{role} has shape {array.shape}, expected {self.layout.shape}")

    @guarded
    def _replace(self, image: Tensor | Region, overflow: Overflow, stream: Stream | None) -> Any:
        nbytes = image.layout.nbytes
        new = Region(Storage(self.device, nbytes, self.live().storage.name), 0, byte_layout(nbytes))
        self.device._residency.start_in(self.live().storage.tier, new.storage)
        job = Transfer(new, image, overflow)
        job.supersedes = True
        task: Task[None] | None
        if stream and new.storage.tier == "device":
            task = job.submit(stream)
        else:  # a file can be full, and then the old values must stay
            run_now(job)
            task = stream.record() if stream else None
        with LOCK:  # the old storage goes with its last reference: another thread may be about to read it
            old, self.region, self.nbytes = self.live(), new, nbytes
        del old
        return task

    def _reader(self, out: Any, dtype: DTypeLike, format: FormatLike | None, overflow: Overflow) -> Transfer:
        region, shape = self.live(), self.layout.shape
        _check_plain(self.layout, format)
        dtypes.check_cast(STRING, STRING if dtype is None else dtypes.resolve(dtype))
        if out is not None:
            if not isinstance(out, np.ndarray) or out.dtype.kind not in "TO":
                raise DTypeError("out for strings must be an array of StringDType or of objects")
            self._check_shape(host.as_out(out, None), "out")
        image = host.empty((region.layout.nbytes,), BYTE)

        def result() -> Array:
            values = strings.decode(image, shape)
            if out is None:
                return values
            out[...] = values.reshape(out.shape)
            return out  # type: ignore[no-any-return]

        return Transfer(_raw(image), region, overflow, result, fresh=True)


def contents_for(storage: Storage, offset: int, layout: Layout) -> Contents:
    return (StringContents if layout.dtype is STRING else Contents)(storage, offset, layout)


def _raw(data: Array) -> Tensor:
    return host.tensor(data, data.shape, None, BYTE, "the data")


def _check_plain(layout: Layout, format: FormatLike | None) -> None:
    if format is not None and rounds(as_format(format), layout.shape, STRING) != rounds(PLAIN, layout.shape, STRING):
        raise FormatError(f"a string tensor lies in its logical order, so it cannot have the format {format}")
