"""msprobe's `dump.json`: the tensors of each module or API call, in execution order, with their statistics."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from devaddr.errors import Error, FileFormatError
from devaddr.files.found import Place, Row
from devaddr.files.mindspore import dtype_named
from devaddr.files.tables import number
from devaddr.layout.format import as_shape

INDEX, TENSORS = "dump.json", "dump_tensor_data"
NAME = re.compile(
    r"(?P<op>.+\.(?:forward|backward)(?:\.[0-9]+)?)\.(?:(?P<io>in|out)put\.(?P<slot>[0-9]{1,9})|kwargs|parameters)\b.*"
)

_IN_FILE_NAMES = {"input_args": "input", "input_kwargs": "kwargs"}
_FIGURES = {"min": "Min", "max": "Max", "mean": "Mean", "norm": "Norm"}


class ForeignError(FileFormatError):
    """Another program wrote a file of this name."""


def read_index(path: str) -> Iterator[tuple[Row, str | None]]:
    """Each tensor, named as msprobe names its file, and the path of that file if the dump was to have one."""
    try:
        with open(path, "rb") as file:
            index = json.load(file)
        if not isinstance(index, dict) or not isinstance(index.get("data"), dict):
            raise ForeignError(f"{path}: it has no object 'data', as msprobe's has")
        for order, (name, tensor) in enumerate(_calls(index["data"])):
            yield _row(name, order, tensor), _file(path, tensor.get("data_name"))
    except ForeignError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError, Error) as error:
        raise FileFormatError(f"{path}: {error}") from None


def _calls(data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for call, groups in data.items():
        for group, value in groups.items() if isinstance(groups, dict) else ():
            if ".parameters_grad" in call and isinstance(value, list) and len(value) == 1:
                (value,) = value
            yield from _tensors(f"{call}.{_IN_FILE_NAMES.get(group, group)}", value)


def _tensors(name: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and isinstance(value.get("dtype"), str) and "shape" in value:
        yield name, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(f"{name}.{key}", part)


def _row(name: str, order: int, tensor: dict[str, Any]) -> Row:
    dtype = tensor["dtype"].removeprefix("torch.")
    try:
        figures = {key: number(str(tensor[of])) for key, of in _FIGURES.items() if tensor.get(of) is not None}
        return Row(Place(name), order, as_shape(tensor["shape"]), str(dtype_named(dtype) or dtype), figures)
    except (ValueError, Error) as error:
        raise ValueError(f"tensor {name!r}: {error}") from None


def _file(index: str, name: object) -> str | None:
    """`dump_data_dir` is not used: it is where the dump was written, not where it is now."""
    if not isinstance(name, str) or name == "-1":
        return None
    return os.path.join(os.path.dirname(index), TENSORS, os.path.basename(name))
