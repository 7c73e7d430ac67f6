"""Writing a file so that it appears whole or not at all.

It is written under a temporary name beside its target, and locked meanwhile. A target's temporaries have predictable
names, so the next write finds them. It removes those that are not locked, which killed processes have left.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from devaddr.errors import naming_file

PathLike: TypeAlias = str | os.PathLike[str]

_CACHE_BLOB = re.compile(r".*/blobs/(.*/)?([0-9a-f]{40}|[0-9a-f]{64})")
_LOCK = -1  # the number in the name of a lock file, which is swept like any temporary
_SWEPT_AHEAD = 3  # names past the first free one: as many writers of one target may have been killed together


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[int]:
    """Yield the descriptor of a new file, which takes the place of `path` if the block succeeds.

    Unless it is `durable`, that holds if the process dies, but not if the machine does.
    """
    target = _target(path)
    if os.path.exists(target) and not os.path.isfile(target):
        code = errno.EISDIR if os.path.isdir(target) else errno.EINVAL
        raise OSError(code, "not a regular file", os.fspath(path))
    with naming_file(os.fspath(path)), _temporary(target, _new_file, path) as (temporary, descriptor, own):
        _sweep(target, own, os.path.isfile)  # first, since their space may be needed
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(descriptor, os.stat(target).st_mode & 0o777)
        yield descriptor
        if durable:
            os.fsync(descriptor)
        os.replace(temporary, target)


@contextlib.contextmanager
def staging(path: str, is_needed: Callable[[str], bool]) -> Iterator[str]:
    """Yield a temporary folder beside `path`. It and those of killed writers go at the end, unless they are needed."""
    with _temporary(path, _new_folder, path, is_needed) as (folder, _, own):
        sweep_folders(path, is_needed, own)
        yield folder
        sweep_folders(path, is_needed, own)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """One writer of `path` at a time, for a step that changes several files."""
    while True:
        descriptor = os.open(name := _name(path, _LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with contextlib.suppress(OSError):  # a file system with no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _still_has(name, descriptor):  # else the writer before this one has removed it
                try:
                    yield
                finally:
                    os.unlink(name)
                    with contextlib.suppress(OSError):  # a forked child may have the descriptor too
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                return
        finally:
            os.close(descriptor)


def sweep_folders(path: str, is_needed: Callable[[str], bool], own: int = _LOCK) -> None:
    _sweep(path, own, lambda folder: os.path.isdir(folder) and not is_needed(folder))


def _target(path: PathLike) -> str:
    """A link stays a link, unless it leads to a blob of the Hugging Face cache, which other snapshots may share."""
    target = os.path.realpath(path)
    return os.path.abspath(path) if _CACHE_BLOB.fullmatch(target) and os.path.islink(path) else target


def _name(target: str, number: int) -> str:
    folder, name = os.path.split(target)
    return os.path.join(folder, f".devaddr-{zlib.crc32(os.fsencode(name)):08x}-{number}.tmp")


def _new_file(name: str) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)


def _new_folder(name: str) -> int:
    while True:
        os.mkdir(name)
        with contextlib.suppress(FileNotFoundError):  # another writer has swept the folder, which is not locked yet
            return os.open(name, os.O_RDONLY)


@contextlib.contextmanager
def _temporary(
    target: str, create: Callable[[str], int], shown: PathLike, is_needed: Callable[[str], bool] = lambda name: False
) -> Iterator[tuple[str, int, int]]:
    """Yield its name, its descriptor, and its number."""
    for number in itertools.count():
        try:
            descriptor = create(name := _name(target, number))
        except FileExistsError:
            continue
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(shown)) from None
        try:
            with contextlib.suppress(OSError):  # on a file system with no locks, nothing is ever swept
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if _still_has(name, descriptor):  # else it was swept before it was locked
                yield name, descriptor, number
                return
        finally:
            if _still_has(name, descriptor) and not is_needed(name):
                _remove(name)
            os.close(descriptor)


def _sweep(target: str, own: int, is_litter: Callable[[str], bool]) -> None:
    """`is_litter` is asked under the temporary's lock, since its writer could change the answer until then."""
    for name in (_name(target, each) for each in range(_LOCK, own + 1 + _SWEPT_AHEAD) if each != own):
        with contextlib.suppress(OSError):  # there is no such temporary, or its writer lives
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _still_has(name, descriptor) and is_litter(name):
                    _remove(name)
            finally:
                os.close(descriptor)


def _still_has(name: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.lstat(name), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _remove(name: str) -> None:
    shutil.rmtree(name) if os.path.isdir(name) else os.unlink(name)
