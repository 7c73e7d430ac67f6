"""What devaddr raises. Each error is also the built-in that a Python user would catch."""

import sys
import warnings
from collections.abc import Sequence

MOST_LISTED = 5


class Error(Exception):
    """The base of every devaddr error."""

    def __str__(self) -> str:
        return printable(Exception.__str__(self), keep="\n\t")


class ShapeError(Error, ValueError):
    """A shape, size or offset does not fit."""


class FormatError(Error, ValueError):
    """A format is unknown, malformed, or cannot hold the tensor."""


class DTypeError(Error, TypeError):
    """A dtype is unknown, or a cast is not defined."""


class ArgumentError(Error, ValueError):
    """An argument is wrong in a way that no other error names, such as a read-only `out`."""


class IndexingError(ArgumentError, IndexError):
    """An index or an axis is out of range, or of a kind that is not supported."""


class SharingError(ArgumentError, BufferError):
    """Another library's tensor cannot be viewed."""


class CastOverflowError(Error, OverflowError):
    """A value does not fit the target dtype, under `overflow="raise"`."""


class OutOfMemoryError(Error, MemoryError):
    """Memory cannot be had, even after the caches were dropped."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or its driver failed."""


class StateError(Error, RuntimeError):
    """An address cannot do this now: it was freed, for example."""


class FileFormatError(Error, ValueError):
    """A file is truncated, corrupt, foreign or too new."""


class MissingFileError(FileFormatError, FileNotFoundError):
    """A checkpoint lacks some of its files."""


class CastOverflowWarning(RuntimeWarning):
    """A value did not fit the target dtype, under `overflow="warn"`."""


def check_version(what: str, version: object, newest: int) -> None:
    """Refuse a stored format that a later release wrote, before anything else of it is read."""
    if type(version) is not int or version < 1:
        raise FileFormatError(f"{what} lacks a valid version")
    if version > newest:
        raise FileFormatError(f"{what} has format version {version}, but this devaddr reads up to {newest}; upgrade it")


class naming:
    """Prefixes a devaddr error raised in the block with its subject, as in "tensor 'w': ...".

    A loop in the block may set `which` for each item.
    """

    def __init__(self, kind: str, which: object = None) -> None:
        self.kind, self.which = kind, which

    def __enter__(self) -> "naming":
        return self

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        if isinstance(error, Error):
            error.args = (f"{self.kind} {self.which!r}: {error}",)


class naming_file:
    """Adds this file name to an `OSError` that has none, as those from calls on a descriptor do."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: object, _traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error.filename, str) and error.errno:
            error.filename = self.name


def printable(value: object, keep: str = "") -> str:
    """`str(value)` with control characters escaped, except those in `keep`.

    A name read from a file could otherwise send escape sequences to the terminal.
    """
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def some(names: Sequence[str]) -> str:
    """The first few names, joined by commas, and a count of the rest."""
    more = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def describe(error: Exception) -> str:
    """The error's message for a user, with no errno in front."""
    return (
        f"{error.filename}: {error.strerror}"
        if isinstance(error, OSError) and error.filename and error.strerror
        else str(error)
    )


def warn(warning: Warning) -> None:
    """Issue `warning`, attributed to the nearest caller outside devaddr."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "devaddr":
        level, frame = level + 1, frame.f_back
    # Pass the text: if a filter raised `warning` itself, it would form a reference cycle with its callers' frames.
    warnings.warn(str(warning), type(warning), stacklevel=level)
