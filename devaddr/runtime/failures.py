"""`Failure`: an error of background work, which must reach someone."""

from __future__ import annotations

import copy
import traceback
from typing import ClassVar

from devaddr.errors import Error
from devaddr.runtime.threads import WeakSet, log_failure


class Failure:
    """The error is raised to a waiter or to the destination's next user. If neither comes, it is logged."""

    instances: ClassVar[WeakSet[Failure]] = WeakSet()
    reported = True

    def __init__(self, error: BaseException, reported: bool = False) -> None:
        self.error, self.reported = without_frames(error), reported
        Failure.instances.add(self)

    def report(self) -> BaseException:
        """The error to raise. It is a copy: a traceback on the stored one would keep its frames' memory in a cycle."""
        self.reported = True
        try:
            error = copy.copy(self.error)
        except TypeError:  # a plug-in's class, whose constructor does not take its `args`
            return self.error
        error.__cause__ = self.error.__cause__
        return error

    def log_if_unreported(self) -> None:
        if not self.reported:
            self.reported = True
            log_failure("a task failed, and nothing waited for it", self.error)

    __del__ = log_if_unreported


def without_frames(error: BaseException) -> BaseException:
    """`error` with no traceback, which would keep the arrays and blocks of a failed task alive."""
    if error.__traceback__ and not isinstance(error, Error | OSError):
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__ or link.__context__
    return error
