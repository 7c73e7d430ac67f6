"""What the soak does to devaddr: faults of the driver and the disk, and Ctrl-C."""

import errno
import fcntl
import os
import signal
import threading

import support

import devaddr
from devaddr.runtime import signals
from devaddr.runtime.device import state_of

INJECTED = "injected"
_DRIVER_CALLS = (
    "cuMemAllocFromPoolAsync", "cuMemAlloc", "cuMemHostAlloc", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync",
    "cuMemcpyPeerAsync", "cuLaunchKernel", "cuEventRecord", "cuEventSynchronize", "cuStreamWaitEvent",
)  # fmt: skip


class Faults:
    """While `rate` is not 0, that share of the calls of the backends and of file I/O fails."""

    def __init__(self, devices, random, counts):
        self.rate, self._random, self._counts = 0.0, random, counts
        self._simulated = os.environ.get("CUDASIM") == "1" and support.is_cuda(devices[0])
        for device in devices:
            backend = state_of(device).backend
            for name in ("allocate", "allocate_pinned", "upload", "download", "copy", "zero", "convert", "wait"):
                if call := getattr(backend, name):
                    setattr(backend, name, self._failing(call, name))
            for name in ("record", "synchronize", "synchronize_all") if device != "cpu" else ():
                setattr(backend, name, self._failing_late(getattr(backend, name), name, backend.synchronize))
        os.pwrite, os.preadv = self._writing(os.pwrite), self._reading(os.preadv)

    def _strikes(self, kind, factor=1):
        if strikes := self._random.random() < self.rate * factor:
            self._counts[f"{kind} faults"] += 1
        return strikes

    def _failing(self, call, name):
        def failing(*args):
            allocates = name.startswith("allocate")
            if self._strikes("driver", 10 if allocates else 1):
                full = allocates and self._random.random() < 0.8
                raise (MemoryError if full else devaddr.DeviceError)(f"{INJECTED} in {name}")
            return call(*args)

        return failing

    def _failing_late(self, call, name, synchronize):
        """When these raise, the protocol says that no earlier work is still running."""

        def failing(*args):
            result = call(*args)
            if self._strikes("driver"):
                if result is not None:
                    synchronize(result)
                raise devaddr.DeviceError(f"{INJECTED} in {name}")
            return result

        return failing

    def _writing(self, pwrite):
        def failing(descriptor, data, offset):
            if self._strikes("disk", 3):
                if len(data) > 4096 and self._random.random() < 0.5:
                    return pwrite(descriptor, data[:4096], offset)
                raise OSError(errno.ENOSPC, INJECTED)
            return pwrite(descriptor, data, offset)

        return failing

    def _reading(self, preadv):
        def failing(descriptor, buffers, offset, *flags):
            count = preadv(descriptor, buffers, offset, *flags)
            if self._strikes("disk", 3):
                is_spill = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT  # only it has checksums
                if not is_spill or self._random.random() < 0.5:
                    raise OSError(errno.EIO, INJECTED)
                memoryview(buffers[0])[0] ^= 1
            return count

        return failing

    def arm_simulator(self):
        """Below the backend: make one of the next calls of the simulated driver fail."""
        if self._simulated and self._strikes("simulator", 5):
            support.libcuda().cudasimFail(self._random.choice(_DRIVER_CALLS).encode(), 1, 999)


class CtrlC:
    """Real signals to the main thread. They raise only while it is `armed`, which is within devaddr's calls."""

    SIGNALS = signal.SIGINT, signal.SIGUSR1

    def __init__(self, random):
        self.armed, self._random = False, random
        signals.GRACE = 0  # as for Python's own handler, so that it also lands within operations
        for number in self.SIGNALS:
            signal.signal(number, self)

    def __call__(self, number, frame):
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def press_until(self, stop):
        while not stop.wait(self._random.expovariate(1 / 0.015)):
            signal.pthread_kill(threading.main_thread().ident, self._random.choice(self.SIGNALS))
