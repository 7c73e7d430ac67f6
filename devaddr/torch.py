"""Running a PyTorch model whose weights are addresses. No other public module imports PyTorch."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch

from devaddr import dtypes
from devaddr.address import DeviceAddress, layout_of, real_layout, use, view_of
from devaddr.dtypes import DType, DTypeLike
from devaddr.errors import ArgumentError, DeviceError, DTypeError, StateError, naming, some
from devaddr.files.atomic import PathLike
from devaddr.layout.format import PLAIN
from devaddr.public import publish as _publish
from devaddr.runtime import registry
from devaddr.runtime.checkpoint import Checkpoint, Region
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.weights.matching import match, owner_of

__all__ = ["load_model"]

_TORCH_DEVICES = ("cpu", "cuda")
_tree = torch.utils._pytree
_COMPOSITE = "CompositeImplicitAutograd"


def load_model(model: Any, path: PathLike, *, device: DeviceLike = None, dtype: DTypeLike = None) -> Any:
    """Bind an `nn.Module`, which may be on `meta`, to a checkpoint for inference, and return it.

    A submodule's weights are on the device while it runs, and the device's limit decides which stay there. `dtype`
    applies to float tensors; by default they keep the file's, and quantized weights take the model's. Tied weights stay
    tied, unless the checkpoint has different values for them. Parameters are read-only. Tensors that the model has no
    place for are a `RuntimeWarning`. A call that is refused leaves the model as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")
    target = registry.state(device)
    if target.name.partition(":")[0] not in _TORCH_DEVICES:
        raise DeviceError(f"PyTorch cannot use the memory of {target.name}; a model runs on cpu or on CUDA")
    wanted = None if dtype is None else dtypes.resolve(dtype)
    if wanted and wanted.kind != "float":
        raise DTypeError(f"dtype={wanted} is not a floating-point type")
    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, torch.Tensor)}
    sources = match(model, state, os.fsdecode(path), target)
    replacements = _unsaved_buffers(model, set(state.values()), target)
    for source in sources:
        tensor = state[source.names[0]]
        cast_to = wanted or (dtypes.resolve(tensor.dtype) if source.is_quantized else None)
        with naming("tensor", source.address.name), torch.inference_mode(False):
            weight = _stand_in(tensor, source.address, None if source.keeps_dtype else cast_to)
        if replacements.setdefault(tensor, weight) is not weight:  # the checkpoint unties it
            replacements |= {owner_of(model, name): weight for name in source.names}
    for module in model.modules():
        _bind(module, replacements)
    return model


class _Mapped(NamedTuple):
    """A weight whose device memory is the mapping of its checkpoint. That stays valid through an eviction."""

    checkpoint: Checkpoint
    tensor: Any


class _Weight(torch.Tensor):  # type: ignore[misc]
    """What a module holds between its calls, or a view of that. It has no data until an operator reads it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    address: DeviceAddress
    mapped: _Mapped | None
    geometry: Any  # a tensor on `meta` with its shape, strides and offset

    def __new__(cls, address: DeviceAddress, mapped: _Mapped | None, geometry: Any) -> _Weight:
        place = geometry.shape, geometry.stride(), geometry.storage_offset()
        weight: _Weight = torch.Tensor._make_wrapper_subclass(
            cls, *place, dtype=geometry.dtype, device=str(address.device)
        )
        weight.address, weight.mapped, weight.geometry = address, mapped, geometry
        return weight

    def fetch(self) -> Any:
        """A plain tensor, which keeps the data on the device for as long as it or a view of it lives."""
        if self.mapped:
            self.mapped.checkpoint.check()
        whole = torch.from_dlpack(self.address)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if operator.is_view and isinstance(first, cls):
            if operator.has_kernel_for_dispatch_key(_COMPOSITE):  # such as `reshape`, which may be a view or a copy
                return operator.decompose(*args, **kwargs)
            with torch.inference_mode(first.is_inference()):  # a view is an inference tensor only if its base is
                views = operator(first.geometry, *_tree.tree_map_only(cls, cls.fetch, args[1:]), **kwargs)
                if all(view.dtype == first.dtype for view in _tree.tree_leaves(views)):
                    return _tree.tree_map(functools.partial(cls, first.address, first.mapped), views)
                return operator(*_tree.tree_map_only(cls, cls.fetch, args), **kwargs)
        is_in_place = operator.__name__.partition(".")[0].endswith("_")
        for written in _tree.tree_leaves(first if is_in_place else kwargs.get("out")):
            if isinstance(written, cls) and view_of(written.address).storage.read_only:
                raise _read_only(written, str(operator))
        args, kwargs = _tree.tree_map_only(cls, cls.fetch, (args, kwargs))
        return operator(*args, **kwargs)

    @property
    def data(self) -> Any:
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:  # which is what `Module.to` assigns where it has nothing to change
            raise StateError(f"{self.address.name!r} is bound to its checkpoint; load_model takes dtype= and device=")

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().clone().numpy(force=force)

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __deepcopy__(self, memo: object) -> Any:
        values = self.detach().clone()
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values

    def __reduce_ex__(self, protocol: object) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<weight of shape {tuple(self.shape)} in {self.address!r}>"


def _read_only(weight: _Weight, writer: str) -> StateError:
    return StateError(f"the parameter {weight.address.name!r} is read-only, so {writer} cannot write it")


class _Forward:
    """Takes the place of a module's `forward`, and gives the module plain tensors for the length of each call."""

    def __init__(self, module: Any) -> None:
        functools.update_wrapper(self, module.forward)  # transformers reads its signature
        self._module, self._forward = module, module.forward

    def __call__(self, *args: Any, **options: Any) -> Any:
        module = self._module
        tables = module._parameters, module._buffers
        weights = [(table, name, each) for table in tables for name, each in table.items() if type(each) is _Weight]
        mapped = [weight for _, _, weight in weights if weight.mapped]
        # PyTorch picks some kernels by `requires_grad`. But a graph would keep every weight on the device.
        keeps_flag, lent = not torch.is_grad_enabled(), []
        with use(reads=[weight.address for weight in mapped]) if mapped else contextlib.nullcontext():
            _check(mapped)
            try:
                for table, name, weight in weights:
                    table[name] = tensor = weight.mapped.tensor if weight.mapped else weight.fetch()
                    tensor.requires_grad = keeps_flag and weight.requires_grad
                    lent.append(tensor)
                result = self._forward(*args, **options)
            finally:
                for (table, name, weight), tensor in zip(weights, lent):
                    if table.get(name) is tensor:  # else the module has assigned a new one
                        table[name] = weight
                        if isinstance(module, torch.nn.RNNBase):  # it also keeps a list of them
                            setattr(module, name, weight)
        _check(mapped)
        return result


def _check(weights: list[Any]) -> None:
    """Raise unless these mapped weights still have the values of their checkpoint."""
    for weight in weights:
        weight.mapped.checkpoint.check()
        if weight.mapped.tensor._version:
            raise _read_only(weight, "its module")


def _unsaved_buffers(model: Any, saved: Container[Any], device: DeviceState) -> dict[Any, Any]:
    """The buffers that are in no checkpoint, such as rotary frequencies, as plain tensors on the device."""
    buffers: dict[Any, Any] = {}
    for path, module in model.named_modules():
        unsaved = {name: each for name, each in module.named_buffers(recurse=False) if each not in saved}
        values = _computed_again(model, module) if any(each.is_meta for each in unsaved.values()) else unsaved
        if lost := [f"{path}.{name}".lstrip(".") for name in unsaved if name not in values]:
            raise StateError(
                f"the buffers {some(lost)} are on the meta device, and are not part of a checkpoint; build the model "
                "with only its parameters there, as accelerate.init_empty_weights() does"
            )
        buffers |= {each: values[name].to(device.name) for name, each in unsaved.items()}
    return buffers


def _computed_again(model: Any, module: Any) -> dict[str, Any]:
    """The buffers that have values, or get them from transformers' `_init_weights`.

    It runs on two copies of the module whose buffers start out different. A buffer that it has set is equal in both.
    """
    twins = copy.copy(module), copy.copy(module)
    for filler, twin in enumerate(twins):
        twin._parameters = {  # on `meta`, so that the real ones are not initialized
            name: each if each is None else torch.empty(each.shape, dtype=each.dtype, device="meta")
            for name, each in module._parameters.items()
        }
        twin._buffers = {
            name: torch.full(each.shape, filler, dtype=each.dtype) if each is not None and each.is_meta else each
            for name, each in module._buffers.items()
        }
        if hasattr(model, "_init_weights"):
            model._init_weights(twin)
    first, second = (dict(twin.named_buffers(recurse=False)) for twin in twins)
    return {name: each for name, each in first.items() if torch.equal(each, second[name])}


def _stand_in(old: Any, address: DeviceAddress, dtype: DType | None) -> _Weight:
    if not dtype or real_layout(address).dtype.kind != "float":
        dtype = layout_of(address).dtype
    if (dtype.bits % 8 and dtype.kind != "bool") or not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        raise DTypeError(f"PyTorch has no {dtype}; pass dtype=")
    address = address.to(dtype=dtype, format=PLAIN)
    geometry = torch.empty(address.shape, dtype=getattr(torch, dtype.name), device="meta")
    storage, mapped = view_of(address).storage, None
    storage.read_only = isinstance(old, torch.nn.Parameter)
    region = storage.file if storage.read_only and storage.device.on_host else None
    if isinstance(region, Region) and (pages := region.serve_as_device_memory(dtype.alignment)):
        tensor = torch.from_numpy(pages.bytes(region.nbytes)).view(geometry.dtype).view(address.shape)
        mapped = _Mapped(region.checkpoint, tensor.detach())
    weight = _Weight(address, mapped, geometry)
    return torch.nn.Parameter(weight, old.requires_grad and dtype.is_float) if storage.read_only else weight


def _bind(module: Any, replacements: Mapping[Any, Any]) -> None:
    """The keys of `replacements` are tensors, or a module and the name of one of its tensors."""
    own = [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]
    for name, tensor in own:
        setattr(module, name, replacements.get((module, name), replacements.get(tensor, tensor)))
    if any(type(getattr(module, name)) is _Weight for name, _ in own) and not isinstance(module.forward, _Forward):
        module.forward = _Forward(module)


_publish(globals())
