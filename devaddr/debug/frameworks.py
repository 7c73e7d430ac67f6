"""The tensors of PyTorch and MindSpore, alone or nested. Neither framework is imported here."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from devaddr import dtypes
from devaddr.address import DeviceAddress
from devaddr.transfer import pytorch


def is_instance(x: object, module: str, name: str) -> bool:
    """Whether `x` is of this class of a framework, which it cannot be unless the framework is imported."""
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_tensor(x: object) -> bool:
    """Whether it is an address, an array or a tensor of any framework."""
    return isinstance(x, DeviceAddress) or (
        not isinstance(x, np.generic) and (hasattr(x, "__dlpack__") or hasattr(x, "__array__"))
    )


def on_host(x: Any) -> Any:
    """A framework's tensor as a dense one in host memory, with its own dtype. Anything else is returned as it is."""
    if is_instance(x, "mindspore", "Tensor"):
        if x.dtype == sys.modules["mindspore"].bfloat16:  # its own export to NumPy depends on how it was built
            return x.float().asnumpy().astype(dtypes.resolve("bfloat16").numpy)
        return x.asnumpy()
    if is_instance(x, "torch", "Tensor"):
        if x.is_meta or not (x.is_nested or x.is_quantized or x.layout != sys.modules["torch"].strided):
            pytorch.check_memory(x)
        x = x.detach()
        x = x.to_padded_tensor(0) if x.is_nested else x.dequantize() if x.is_quantized else x.to_dense()
    return x.detach().cpu() if hasattr(x, "detach") else x


def is_structure(x: object) -> bool:
    """Whether it holds several tensors. Sequences of numbers, and lists of NumPy's arrays, count as one tensor."""
    if isinstance(x, tuple | list):
        stacked = np.ndarray if isinstance(x, list) else ()
        return any((is_tensor(part) and not isinstance(part, stacked)) or is_structure(part) for part in x)
    return isinstance(x, Mapping) or (dataclasses.is_dataclass(x) and not isinstance(x, type) and not is_tensor(x))


def named_parts(x: Any, name: str, slot: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The name, the slot and the value of each part of `x`.

    The items of an outer tuple take the next slots, so a layer that returns `y` pairs with one that returns
    `(y, None)`. Other keys and indices go into the name.
    """
    outer = x if isinstance(x, tuple | list) and is_structure(x) else [x]
    for index, part in enumerate(outer):
        if part is not None or x is None:
            yield from ((name + path, slot + index, leaf) for path, leaf in _leaves(part))


def _leaves(x: Any) -> Iterator[tuple[str, Any]]:
    if not is_structure(x):
        yield "", x
        return
    keyed = dict(enumerate(x)) if isinstance(x, tuple | list) else x
    if not isinstance(keyed, Mapping):
        keyed = {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    for key, part in keyed.items():
        if part is not None:
            yield from ((f"[{key}]{path}", leaf) for path, leaf in _leaves(part))
