"""`Disk`: a device's spill space, in one nameless file, so that nothing outlives the process."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import importlib
import mmap
import os
import select
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from devaddr import _core, engine
from devaddr._core import Block, Descriptor
from devaddr.caching import cached_property
from devaddr.dtypes import Array
from devaddr.runtime.allocator import aligned
from devaddr.runtime.memory import OwnedFile
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.threads import ForkAware, WeakSet

CHUNK = 2 << 20  # the most that is read or written at once
_PAGE = 4096  # what direct I/O must be aligned to, at most
_DIRECT = getattr(os, "O_DIRECT", 0)
_ENDLESS = 1 << 61


@cache
@uninterrupted
def import_file_modules() -> None:
    """They are slow to import, so that is put off until a file may be needed, but not into an operation.

    A finalizer may wait for that operation while its thread holds the import lock, and a fork may cut an import short.
    """
    for name in "tempfile", "xxhash":
        importlib.import_module(name)


def default_directory() -> str:
    """The first usual place for temporary files that is on a disk, since /tmp often is not."""
    import tempfile

    in_memory = set()
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.partition(" - ")[2].split()[0] in ("tmpfs", "ramfs"):
                in_memory.add(os.makedev(*map(int, line.split()[2].split(":"))))
    for directory in (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache"), os.path.expanduser("~")):
        if os.access(directory, os.W_OK | os.X_OK) and os.stat(directory).st_dev not in in_memory:
            return directory
    return tempfile.gettempdir()


class _Child(NamedTuple):
    """A forked process, which may read the blocks that were in use at the fork for as long as it lives."""

    alive: Descriptor | None  # a pipe that ends when the child and its own children do; None if none could be had
    blocks: list[Block]

    def has_ended(self) -> bool:
        if self.alive is None:
            return False
        poller = select.poll()
        poller.register(self.alive.number)
        return bool(poller.poll(0))


class Children(ForkAware):
    """Keeps the blocks of every spill file for the forked processes that may read them."""

    def __init__(self) -> None:
        self._blocks: WeakSet[Block] = WeakSet()
        self._living: dict[int, _Child] = {}  # by id
        self._forks: dict[int, tuple[_Child, Descriptor | None]] = {}  # under way, by thread, with the child's end
        self._parents: list[Descriptor | None] = []  # this process's ends of its ancestors' pipes
        super().__init__()

    def note(self, block: Block) -> None:
        self._blocks.add(block)
        for child, _ in list(self._forks.values()):  # `before_fork` may have looked already
            child.blocks.append(block)

    def forget_ended(self) -> None:
        for key, child in list(self._living.items()):
            if child.has_ended():
                self._living.pop(key, None)

    def before_fork(self) -> None:
        self.forget_ended()
        ours = theirs = None
        with contextlib.suppress(OSError):
            ours, theirs = map(Descriptor, os.pipe())
        self._forks[threading.get_ident()] = (child := _Child(ours, [])), theirs
        child.blocks.extend(self._blocks)

    def after_fork_in_parent(self) -> None:
        if (fork := self._forks.pop(threading.get_ident(), None)) and fork[0].blocks:
            self._living[id(fork[0])] = fork[0]

    def after_fork_in_child(self) -> None:
        self._living.clear()
        self._blocks = WeakSet()
        self._parents += [end for child, end in self._forks.values() if child.blocks]
        self._forks = {}


_children = Children()


class SpillFile(OwnedFile, ForkAware):
    """Only the process that made it writes it. Its forked children go on reading it."""

    def __init__(self, directory: str) -> None:
        import tempfile

        with tempfile.TemporaryFile(dir=directory, prefix="devaddr-") as opened:
            OwnedFile.__init__(self, opened, f"the spill file in {directory}")
        self._space = _core.Pool("spill file")
        self._space.grow(_PAGE, None, 0, None, _ENDLESS, True)
        self._bounce_buffers: deque[Array] = deque(maxlen=4)
        self._set_direct(True)
        ForkAware.__init__(self)

    def allocate(self, nbytes: int) -> Block:
        _children.forget_ended()
        block = self._space.reuse(aligned(nbytes, _PAGE), None)
        assert block
        _children.note(block)
        return block

    def trim(self) -> None:
        _children.forget_ended()
        self._space.truncate(self.descriptor)

    def after_fork_in_child(self) -> None:
        self._bounce_buffers.clear()  # they are shared mappings

    def _set_direct(self, direct: bool) -> None:
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, _DIRECT if direct else 0)
        except OSError:
            direct = False
        self._direct = direct and bool(_DIRECT)

    def read(self, offset: int, into: Array) -> None:
        if not self._in_place(super().read, offset, into):
            with self._aligned(into.size) as whole:
                self._retrying(super().read, offset, whole)
                into[:] = whole[: into.size]

    def write(self, offset: int, data: Array) -> None:
        if not self._in_place(super().write, offset, data):
            with self._aligned(data.size) as whole:
                whole[: data.size], whole[data.size :] = data, 0
                self._retrying(super().write, offset, whole)

    def _in_place(self, move: Callable[[int, Array], None], offset: int, data: Array) -> bool:
        """Move whole pages with no copy, if their memory allows it."""
        if data.size % _PAGE or engine.pointer(data) % _PAGE:
            return False
        try:
            self._retrying(move, offset, data)
        except OSError as error:
            if error.errno == errno.EFAULT:  # a driver's own mapping, which direct I/O cannot reach
                return False
            raise
        return True

    def _retrying(self, move: Callable[[int, Array], None], offset: int, whole: Array) -> None:
        direct = self._direct
        try:
            move(offset, whole)
        except OSError as error:
            if error.errno != errno.EINVAL or not direct:
                raise
            self._set_direct(False)  # the file system took the flag, but not the request
            self._retrying(move, offset, whole)

    @contextlib.contextmanager
    def _aligned(self, nbytes: int) -> Iterator[Array]:
        """An aligned buffer, for the length of the block."""
        try:
            pages = self._bounce_buffers.pop()
        except IndexError:
            pages = np.frombuffer(mmap.mmap(-1, CHUNK), np.uint8)
        try:
            yield pages[: aligned(nbytes, _PAGE)]
        finally:
            self._bounce_buffers.append(pages)


class Disk(ForkAware):
    def __init__(self, directory: str | None) -> None:
        self.directory = directory
        super().__init__()

    @cached_property
    def file(self) -> SpillFile:
        """Opened on first use."""
        return SpillFile(self.directory or default_directory())

    def trim(self) -> None:
        if "file" in vars(self):
            self.file.trim()

    def after_fork_in_child(self) -> None:
        vars(self).pop("file", None)
