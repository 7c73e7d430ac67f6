"""Writing a file so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike, *, durable: bool = True) -> Iterator[int]:
    """Yield the descriptor of a new file, which takes the place of `path` if the block succeeds.

    Unless it is `durable`, that holds if the process dies, but not if the machine does.
    """
    target = os.path.realpath(path)  # a link stays a link
    if os.path.exists(target) and not os.path.isfile(target):
        code = errno.EISDIR if os.path.isdir(target) else errno.EINVAL
        raise OSError(code, "not a regular file", os.fspath(path))
    temporary = os.path.join(os.path.dirname(target), f".devaddr-{os.urandom(8).hex()}.tmp")
    try:
        descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with contextlib.suppress(FileNotFoundError):
            os.fchmod(descriptor, os.stat(target).st_mode & 0o777)
        yield descriptor
        if durable:
            os.fsync(descriptor)
        os.replace(temporary, target)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
        raise
    finally:
        os.close(descriptor)
