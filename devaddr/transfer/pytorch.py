"""What PyTorch's tensors need beyond DLPack. Only a program that has imported PyTorch can have one."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from devaddr import dtypes
from devaddr.dtypes import DType
from devaddr.errors import DTypeError, SharingError

# PyTorch's own classes, as opposed to subclasses, which may keep their values elsewhere.
_PLAIN_CLASS_NAMES = ("torch", "Tensor"), ("torch.nn.parameter", "Parameter")
plain_classes: set[type] = set()  # those that `is_plain_class` has seen, so that hot paths can skip the call


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_class(value: object) -> bool:
    kind = type(value)
    if (kind.__module__, kind.__name__) in _PLAIN_CLASS_NAMES:
        plain_classes.add(kind)
    return kind in plain_classes


def is_lazy(value: Any) -> bool:
    """Whether it is a tensor whose memory PyTorch has yet to conjugate or negate."""
    return is_tensor(value) and bool(value.is_conj() or value.is_neg())


def host_pointer(tensor: Any) -> int:
    """The pointer of a tensor of a plain class, if that is contiguous host memory that holds its values; else 0.

    `Tensor.__dlpack__` takes several times as long as a small copy does.
    """
    try:
        if not tensor.is_cpu or tensor.is_nested or tensor.is_neg() or not tensor.is_contiguous():
            return 0
        storage, pointer = tensor.untyped_storage(), tensor.data_ptr()
        start: int = storage.data_ptr()
        return pointer if start and pointer + tensor.nbytes <= start + storage.nbytes() else 0
    except RuntimeError:  # it has no storage: it is sparse, for example
        return 0


@lru_cache(maxsize=256)
def plain_dtype(dtype: object) -> DType | None:
    """Our dtype for PyTorch's, unless its values are packed, quantized or complex, which may be lazily conjugated."""
    with contextlib.suppress(DTypeError):
        return own if (own := dtypes.resolve(dtype)).bits >= 8 and own.kind != "complex" else None
    return None


def check_memory(tensor: Any) -> None:
    """Raise unless the tensor's values lie in memory of its own. PyTorch exports others too, with a bad pointer."""
    try:
        reason = _why_no_memory(tensor)
    except (TypeError, RuntimeError) as error:
        reason = f"its class, {type(tensor).__name__}, refuses to describe it ({error})"
    if reason:
        raise SharingError(f"the tensor is not a plain array: {reason}")


def _why_no_memory(tensor: Any) -> str | None:
    torch, name = sys.modules["torch"], type(tensor).__name__
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"{name} is a subclass that keeps its values in its own way; pass the plain tensor that it stands for"
    if torch.nn.parameter.is_lazy(tensor):
        return f"it is an {name}, which has no values yet"
    if tensor.is_meta:
        return "it is on the meta device, which holds no values"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "it is nested; pad or unbind it" if tensor.is_nested else f"it is {tensor.layout}; call to_dense()"
    if tensor.is_quantized:
        return "it is quantized; call dequantize() or int_repr()"
    if not tensor.numel():
        return None
    try:
        storage = tensor.untyped_storage()
        start, nbytes = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        start = nbytes = None
    if nbytes == 0:
        return "its storage was released, so it has no values"
    if not start:
        return "it has no memory of its own, as within vmap, grad or functionalize; clone() it, or pass it outside"
    last = tensor.storage_offset() + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return f"its storage was cut to {nbytes} bytes" if (last + 1) * tensor.element_size() > nbytes else None


def write_notice(tensor: Any) -> Callable[[], object]:
    """The call that tells autograd of a write to the tensor's memory, as PyTorch's own writes do."""
    return partial(sys.modules["torch"].autograd.graph.increment_version, tensor)
