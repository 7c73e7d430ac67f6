"""The conformance suite passes sound backends, and blames the right promise of each broken one."""

import json
import mmap
import threading
import time

import numpy as np
import pytest
from plugins import Toy, toy

from devaddr import backends, cli, engine, testing
from devaddr.backends import Position

pytestmark = pytest.mark.usefixtures("own_backends")


class Slow(Toy):
    """Uploads take a moment, as on a bus, so that what overtakes them always does."""

    def upload(self, queue, dst, src):
        queue.launch(time.sleep, 0.002 * (src.size == 2 << 20))
        super().upload(queue, dst, src)


class EarlyEvent(Slow):
    def record(self, queue):
        return toy["DriverStream"]().launch(lambda: None)


class IgnoredWait(Slow):
    def wait(self, queue, event):
        pass


class ShortUpload(Toy):
    def upload(self, queue, dst, src):
        super().upload(queue, dst, src[:-1])


class ShortDownload(Toy):
    def download(self, queue, dst, src):
        super().download(queue, dst[:-1], src)


class ShortCopy(Toy):
    def copy(self, queue, dst, src, nbytes):
        super().copy(queue, dst, src, nbytes - 1)


class CopyWithoutOffset(Toy):
    def copy(self, queue, dst, src, nbytes):
        super().copy(queue, dst, Position(src.buffer, 0), nbytes)


class LongZero(Toy):
    def zero(self, queue, dst, nbytes):
        super().zero(queue, dst, nbytes + -nbytes % 4)


class Overlapping(Toy):
    """Each block starts on the last byte of the one before."""

    def __init__(self, index):
        super().__init__(index)
        self.arena, self.end = np.empty(64 << 20, np.uint8), 0

    def allocate(self, nbytes):
        self.driver.blocks[handle := next(self.driver.handles)] = self.arena[self.end : self.end + nbytes]
        self.end += nbytes - 1
        return handle


class HostLeak(Toy):
    capacity, kept = None, ()

    def free(self, buffer):
        self.kept += (self.driver.blocks[buffer],)
        super().free(buffer)


class DeviceLeak(Toy):
    """Loses the device's memory, which the process does not show."""

    def free(self, buffer):
        with self.driver.lock:
            self.driver.blocks[buffer] = np.broadcast_to(np.uint8(0), self.driver.blocks[buffer].shape)


class WrongError(Toy):
    def allocate(self, nbytes):
        if nbytes > self.capacity:
            raise RuntimeError("error 207001")
        return super().allocate(nbytes)


class KeptArray(Toy):
    def download(self, queue, dst, src):
        super().download(queue, dst, src)
        self.last = dst


class NarrowOffset(Toy):
    mask = 0xFFFF

    def upload(self, queue, dst, src):
        super().upload(queue, Position(dst.buffer, dst.offset & self.mask), src)


class NarrowSize(Toy):
    def copy(self, queue, dst, src, nbytes):
        super().copy(queue, dst, src, nbytes & 0xFFFFFF)


class Pinning(Toy):
    """Raises `OSError` where `MemoryError` is due."""

    def allocate_pinned(self, nbytes):
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8), lambda: None


class PinnedLeak(Pinning):
    kept = ()

    def allocate_pinned(self, nbytes):
        self.kept += (super().allocate_pinned(nbytes),)
        return self.kept[-1]


class Converting(Toy):
    """Sound. Its copies take no keywords, since arguments come by position."""

    def upload(self, *arguments):
        super().upload(*arguments)

    def copy(self, *arguments):
        super().copy(*arguments)

    def zero(self, *arguments):
        super().zero(*arguments)

    def convert(self, queue, plan, dst, src, saturate, flag):
        def kernel():
            to, source, word = (at and self.driver.window(*at, 1) for at in (dst, src, flag))
            if engine.run(plan, to, source, saturate) and flag:
                word[0] = 1

        queue.launch(kernel)


class Quantizing(Converting):
    def convert_scaled(self, queue, plan, operands, flag):
        def kernel():
            pointers = operands._make(at and engine.pointer(self.driver.window(*at, 1)) for at in operands)
            if engine.run_scaled(plan, pointers) and flag:
                self.driver.window(*flag, 1)[0] = 1

        queue.launch(kernel)


class NoTensorScale(Quantizing):
    def convert_scaled(self, queue, plan, operands, flag):
        super().convert_scaled(queue, plan._replace(tensor_factor=None), operands._replace(tensor_factor=None), flag)


class NoFlag(Converting):
    def convert(self, queue, plan, dst, src, saturate, flag):
        super().convert(queue, plan, dst, src, saturate, None)


class NoSaturation(Converting):
    def convert(self, queue, plan, dst, src, saturate, flag):
        super().convert(queue, plan, dst, src, False, flag)


class NoPadding(Converting):
    def convert(self, queue, plan, *rest):
        super().convert(queue, type(plan)(plan.src, plan.dst, plan.copies), *rest)


class FalsePeer(Toy):
    def reaches(self, other):
        return isinstance(other, FalsePeer)


def with_status(status, results):
    return [result.name for result in results if result.status == status]


def test_the_device_conforms(device):
    assert [result for result in testing.check(device) if result.status in ("broken", "unchecked")] == []


def test_the_command_passes_a_backend_that_converts(capsys):
    backends.register("sound", Quantizing)
    assert cli.main(["conformance", "sound:1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    absent = [result["name"] for result in report["results"] if result["status"] != "kept"]
    assert report["conforms"] and absent == ["pinned", "peers", "pointers", "foreign_queues"]


@pytest.mark.parametrize(
    ("backend", "promise", "evidence"),
    [
        (EarlyEvent, "events", "still writing"),
        (IgnoredWait, "wait", "waits for an upload"),
        (ShortUpload, "upload", "upload of 1 bytes at offset 0: byte 0"),
        (ShortDownload, "download", "download of 1 bytes"),
        (ShortCopy, "copy", "copy of 1 bytes"),
        (CopyWithoutOffset, "copy", "copy of 1 bytes"),
        (LongZero, "zero", "byte 1 is 0x00"),
        (Overlapping, "distinct_buffers", "buffer 0 of"),
        (HostLeak, "free", "the process grew"),
        (DeviceLeak, "free", "buffers were freed"),
        (WrongError, "out_of_memory", "RuntimeError: error 207001 (in allocate"),
        (KeptArray, "host_arrays", "given to download"),
        (NarrowOffset, "upload", "at offset 2097157"),
        (NarrowSize, "large", "upload, copy and download"),
        (Pinning, "pinned", "OSError"),
        (PinnedLeak, "pinned", "the process grew"),
        (NoFlag, "casts", "clear despite overflow"),
        (NoSaturation, "casts", "saturating"),
        (NoPadding, "layouts", "to NC1HWC0"),
        (NoTensorScale, "scales", "quantize of (2, 9, 80)"),
        (FalsePeer, "peers", ""),
    ],
)
def test_a_broken_backend_is_blamed_for_the_promise_it_breaks(backend, promise, evidence):
    backends.register("broken", backend)
    results = testing.check("broken")
    assert with_status("broken", results) == [promise]
    assert evidence in next(result.detail for result in results if result.name == promise)
    assert "formats" in with_status("unchecked", results)


def test_a_thorough_check_finds_offsets_of_32_bits():
    class Wrapping(NarrowOffset):
        mask = 0xFFFFFFFF

        def allocate(self, nbytes):
            self.driver.MEMORY = 5 << 30  # whose pages are never touched
            return super().allocate(nbytes)

    try:
        np.empty(5 << 30, np.uint8)
    except MemoryError:
        pytest.skip("needs 5 GiB of address space")
    backends.register("wrapping", Wrapping)
    assert with_status("broken", testing.check("wrapping", thorough=True)) == ["large"]


def test_the_command_reports_a_hang_and_fails(capsys):
    release = threading.Event()
    backends.register("stuck", type("Stuck", (Toy,), {"allocate": lambda self, nbytes: release.wait() / 0}))
    assert cli.main(["conformance", "stuck", "--timeout", "0.05"]) == 1
    release.set()
    text = capsys.readouterr().out
    assert "did not end within 0.05 s" in text and text.endswith("stuck:0 breaks: events\n")


@pytest.mark.parametrize("arguments", [["nonesuch"], ["cpu", "--timeout", "0"]])
def test_the_command_refuses_bad_arguments(arguments, capsys):
    assert cli.main(["conformance", *arguments]) == 2
    assert capsys.readouterr().err.startswith("devaddr: error: ")
