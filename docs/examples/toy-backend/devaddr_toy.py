"""A complete devaddr backend, for a pretend accelerator with no pointers and no kernels.

`Driver` stands for the vendor's library: memory behind handles, and streams that run in the
background. `ToyBackend` is the part that a port has to write.
"""

import itertools
import os
import threading
from concurrent.futures import Future
from queue import SimpleQueue
from typing import ClassVar

import numpy as np

from devaddr import DeviceError
from devaddr.backends import Backend, Position


class Driver:
    MEMORY = 512 << 20

    def __init__(self):
        self.blocks, self.handles, self.lock = {}, itertools.count(1), threading.Lock()

    def malloc(self, nbytes):
        """A handle, or 0."""
        with self.lock:
            if nbytes + sum(block.size for block in self.blocks.values()) > self.MEMORY:
                return 0
            handle = next(self.handles)
            self.blocks[handle] = np.empty(nbytes, np.uint8)
            return handle

    def release(self, handle):
        with self.lock:
            del self.blocks[handle]

    def window(self, handle, offset, nbytes):
        return self.blocks[handle][offset : offset + nbytes]


class DriverStream:
    """Runs calls in order. After a failure it runs no more, and all later results are that failure."""

    def __init__(self):
        self.calls, self.process = SimpleQueue(), os.getpid()
        threading.Thread(target=self.serve, daemon=True).start()

    def launch(self, function, *args):
        if os.getpid() != self.process:
            raise DeviceError("the toy driver does not survive a fork; use the 'spawn' method")
        self.calls.put((result := Future(), function, args))
        return result

    def serve(self):
        failure = None
        while True:
            result, function, args = self.calls.get()
            try:
                if not failure:
                    function(*args)
            except Exception as error:
                failure = error
            del function, args  # before anyone hears that the memory is no longer needed
            result.set_result(failure)


class ToyBackend(Backend):
    protocol = 1
    formats: ClassVar = {"TOY_TILES": "... (r1 r0:4) (c1 c0:8) -> ... r1 c1 r0 c0"}
    description = "a pretend accelerator"
    capacity = Driver.MEMORY

    @classmethod
    def count(cls):
        return 2

    def __init__(self, index):
        super().__init__(index)
        self.driver = Driver()

    def allocate(self, nbytes):
        if not (handle := self.driver.malloc(nbytes)):
            raise MemoryError("the toy device is full")  # devaddr now empties its caches, spills, and retries
        return handle

    def free(self, buffer):
        self.driver.release(buffer)

    def upload(self, queue, dst: Position, src):
        queue.launch(np.copyto, self.driver.window(*dst, src.size), src)

    def download(self, queue, dst, src: Position):
        queue.launch(np.copyto, dst, self.driver.window(*src, dst.size))

    def copy(self, queue, dst: Position, src: Position, nbytes):
        queue.launch(np.copyto, self.driver.window(*dst, nbytes), self.driver.window(*src, nbytes))

    def create_queue(self):
        return DriverStream()

    def record(self, queue):
        return queue.launch(lambda: None)

    def wait(self, queue, event):
        queue.launch(event.result)

    def synchronize(self, event):
        if failure := event.result():
            raise DeviceError(f"the toy device failed: {failure}")
