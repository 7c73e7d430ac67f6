"""The conformance suite: which of the protocol's promises a backend keeps. It needs no test runner."""

from devaddr.testing.suite import Result, check

__all__ = ["Result", "check"]
