"""The conformance suite: which of the protocol's promises a backend keeps. It needs no test runner."""

from devaddr.public import publish as _publish
from devaddr.testing.suite import Result, check

__all__ = ["Result", "check"]

_publish(globals())
