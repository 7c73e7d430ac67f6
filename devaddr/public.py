"""Public names go by their public path, in pickles and tracebacks, so that the modules behind them can move."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Say that the classes and functions in the `__all__` of a package belong to it."""
    for name in namespace["__all__"]:
        if callable(value := namespace.get(name)):
            value.__module__ = namespace["__name__"]
