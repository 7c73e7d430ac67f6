"""Lets a backend set up its thread once for all the driver calls of an operation, and not once for each."""

from __future__ import annotations

import threading
from collections.abc import Callable


class _Scope(threading.local):
    """Within `with scope:`, a backend may leave its context current, and put the call that undoes that here."""

    depth = 0
    current: object = None
    undo: Callable[[], object] | None = None
    # Makes the context current again after a finalizer interrupted a driver call.
    resume: Callable[[], object] | None = None

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            self.restore()
        elif self.resume:
            self.resume()

    def restore(self) -> None:
        """Restore the context that the thread had before the scope, which code outside devaddr expects."""
        undo, self.current, self.undo = self.undo, None, None
        if undo:
            undo()


scope = _Scope()

# Called last of all at exit: a driver's bindings may not survive the way that Python ends a daemon thread.
closers: list[Callable[[], object]] = []
