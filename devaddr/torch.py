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
from devaddr.address import DeviceAddress, layout_of, use, view_of
from devaddr.dtypes import DType, DTypeLike
from devaddr.errors import ArgumentError, DeviceError, DTypeError, FileFormatError, ShapeError, StateError, naming, some
from devaddr.files import quantized
from devaddr.files.atomic import PathLike
from devaddr.files.checkpoints import read_checkpoint
from devaddr.layout.format import PLAIN
from devaddr.public import publish as _publish
from devaddr.runtime import registry
from devaddr.runtime.checkpoint import Checkpoint, Region
from devaddr.runtime.registry import DeviceLike
from devaddr.runtime.state import DeviceState
from devaddr.weights.opening import in_file

__all__ = ["load_model"]

_TORCH_DEVICES = ("cpu", "cuda")


def load_model(model: Any, path: PathLike, *, device: DeviceLike = None, dtype: DTypeLike = None) -> Any:
    """Bind an `nn.Module`, which may be on `meta`, to a checkpoint for inference, and return it.

    A submodule's weights are on the device while it runs, and the device's limit decides which stay there. `dtype`
    applies to float tensors; by default they keep the file's, and quantized weights take the model's. Tied weights stay
    tied, and parameters are read-only. A call that is refused leaves the model as it was.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")
    target = registry.state(device)
    if target.name.partition(":")[0] not in _TORCH_DEVICES:
        raise DeviceError(f"PyTorch cannot use the memory of {target.name}; a model runs on cpu or on CUDA")
    wanted = None if dtype is None else dtypes.resolve(dtype)
    if wanted and wanted.kind != "float":
        raise DTypeError(f"dtype={wanted} is not a floating-point type")
    listing, state = read_checkpoint(os.fsdecode(path)), model.state_dict(keep_vars=True)
    joined = quantized.join(listing, foreign=not listing.tensors.keys() <= state.keys())  # a model may take the parts
    if not joined.unscaled <= state.keys():
        raise FileFormatError(f"{os.fsdecode(path)}: {joined.warning}")
    sources = _match(model, state, in_file(joined.tensors, target), os.fsdecode(path))
    replacements = _unsaved_buffers(model, sources, target)
    for tensor, address in sources.items():
        with naming("tensor", address.name):
            replacements[tensor] = _stand_in(tensor, address, wanted)
    for module in model.modules():
        _bind(module, replacements)
    return model


class _Mapped(NamedTuple):
    """A weight whose device memory is the mapping of its checkpoint. That stays valid through an eviction."""

    checkpoint: Checkpoint
    tensor: Any


class _Weight(torch.Tensor):  # type: ignore[misc]
    """What a module holds between its calls: a shape, a dtype and a device. An operator that reads it fetches it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    address: DeviceAddress
    mapped: _Mapped | None

    def __new__(cls, address: DeviceAddress, mapped: _Mapped | None) -> _Weight:
        dtype = getattr(torch, address.dtype.name)
        weight: _Weight = torch.Tensor._make_wrapper_subclass(
            cls, address.shape, dtype=dtype, device=str(address.device)
        )
        weight.address, weight.mapped = address, mapped
        return weight

    def fetch(self) -> Any:
        """A plain tensor, which keeps the data on the device for as long as it or a view of it lives."""
        if self.mapped:
            self.mapped.checkpoint.check()
        return torch.from_dlpack(self.address)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.detach.default:  # as in `state_dict()`, which must not fetch them all
            return cls(args[0].address, args[0].mapped)
        written = args[0] if args and operator.__name__.partition(".")[0].endswith("_") else None
        if isinstance(written, cls) and view_of(written.address).storage.read_only:
            raise StateError(f"the parameter {written.address.name!r} is read-only, so {operator} cannot write it")
        args, kwargs = torch.utils._pytree.tree_map_only(cls, cls.fetch, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Any:
        values = self.detach().clone()
        return torch.nn.Parameter(values, self.requires_grad) if isinstance(self, torch.nn.Parameter) else values

    def __reduce_ex__(self, protocol: object) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<weight {self.address!r}>"


class _Forward:
    """Takes the place of a module's `forward`, and gives the module plain tensors for the length of each call."""

    def __init__(self, module: Any) -> None:
        functools.update_wrapper(self, module.forward)  # transformers reads its signature
        self._forward, self._tables = module.forward, (module._parameters, module._buffers)

    def __call__(self, *args: Any, **options: Any) -> Any:
        weights = [
            (table, name, each) for table in self._tables for name, each in table.items() if type(each) is _Weight
        ]
        mapped = [weight for _, _, weight in weights if weight.mapped]
        # PyTorch picks some kernels by `requires_grad`. But a graph would keep every weight on the device.
        keeps_flag = not torch.is_grad_enabled()
        with use(reads=[weight.address for weight in mapped]) if mapped else contextlib.nullcontext():
            _check(mapped)
            try:
                for table, name, weight in weights:
                    table[name] = tensor = weight.mapped.tensor if weight.mapped else weight.fetch()
                    tensor.requires_grad = keeps_flag and weight.requires_grad
                result = self._forward(*args, **options)
            finally:
                for table, name, weight in weights:
                    table[name] = weight
        _check(mapped)
        return result


def _check(mapped: list[Any]) -> None:
    for checkpoint in {weight.mapped.checkpoint for weight in mapped}:
        checkpoint.check()


def _match(
    model: Any, state: Mapping[str, Any], weights: Mapping[str, DeviceAddress], path: str
) -> dict[Any, DeviceAddress]:
    """The address for each tensor of the model's state. A tied tensor may be in the file under any of its names."""
    aliases: dict[Any, list[str]] = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            aliases.setdefault(tensor, []).append(name)
    # In transformers, a model with a head and one without share their checkpoints.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    sources, missing = {}, []
    for tensor, names in aliases.items():
        spellings = *names, *(name.removeprefix(prefix) for name in names), *(prefix + name for name in names)
        if (address := next((weights[name] for name in spellings if name in weights), None)) is None:
            missing.append(names[0])
        elif address.shape != tensor.shape:
            shapes = f"{address.shape}, but the model's {names[0]} has {tuple(tensor.shape)}"
            raise ShapeError(f"{path}: tensor {address.name!r} has shape {shapes}")
        else:
            sources[tensor] = address
    if missing:
        raise FileFormatError(f"{path} lacks {len(missing)} of the model's tensors: {some(missing)}")
    return sources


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
    """The buffers that have values, or get them from transformers' `_init_weights`, whatever they held before."""
    twins = copy.copy(module), copy.copy(module)
    for filler, twin in enumerate(twins):
        twin._parameters = {
            name: torch.empty_like(each, device="meta") for name, each in module.named_parameters(recurse=False)
        }
        twin._parameters = module._parameters | twin._parameters
        twin._buffers = {
            name: torch.full(each.shape, filler, dtype=each.dtype) if each is not None and each.is_meta else each
            for name, each in module._buffers.items()
        }
        if hasattr(model, "_init_weights"):
            model._init_weights(twin)
    first, second = (dict(twin.named_buffers(recurse=False)) for twin in twins)
    return {name: each for name, each in first.items() if torch.equal(each, second[name])}


def _stand_in(old: Any, address: DeviceAddress, dtype: DType | None) -> _Weight:
    own = layout_of(address).dtype
    dtype = (
        (dtype or dtypes.resolve(old.dtype))
        if address.scaling
        else dtype
        if dtype and own.kind == "float" and own.bits > 8
        else own
    )
    if (dtype.bits % 8 and dtype.kind != "bool") or not isinstance(getattr(torch, dtype.name, None), torch.dtype):
        raise DTypeError(f"PyTorch has no {dtype}; pass dtype=")
    address = address.to(dtype=dtype, format=PLAIN)
    storage, mapped = view_of(address).storage, None
    storage.read_only = isinstance(old, torch.nn.Parameter)
    region = storage.file if storage.read_only and storage.device.on_host else None
    if isinstance(region, Region) and (pages := region.serve_as_device_memory(dtype.alignment)):
        with torch.inference_mode(False):
            tensor = torch.from_numpy(pages.bytes(region.nbytes)).view(getattr(torch, dtype.name)).view(address.shape)
        mapped = _Mapped(region.checkpoint, tensor.detach())
    weight = _Weight(address, mapped)
    return torch.nn.Parameter(weight, old.requires_grad and dtype.is_float) if storage.read_only else weight


def _bind(module: Any, replacements: Mapping[Any, Any]) -> None:
    own = [
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False, remove_duplicate=False),
    ]
    for name, tensor in own:
        setattr(module, name, replacements.get(tensor, tensor))
    if any(type(getattr(module, name)) is _Weight for name, _ in own) and not isinstance(module.forward, _Forward):
        module.forward = _Forward(module)


_publish(globals())
