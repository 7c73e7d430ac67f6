"""Which tensor of a checkpoint goes to which tensor of a PyTorch model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.address import DeviceAddress
from devaddr.errors import FileFormatError, ShapeError, some, warn
from devaddr.files import quantized
from devaddr.files.checkpoints import Listing, read_checkpoint
from devaddr.runtime.state import DeviceState
from devaddr.weights.opening import in_file

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}  # in BERT's checkpoints
_COMPARED_AT_ONCE = 1 << 20  # values


class Source(NamedTuple):
    names: list[str]  # in the model's state; several, if they are tied
    address: DeviceAddress
    is_quantized: bool
    keeps_dtype: bool  # it is a part of a quantized weight, or a scale for activations


def match(model: Any, state: Mapping[str, Any], path: str, device: DeviceState) -> list[Source]:
    """A source for each tensor of the model's `state`. A tied tensor may be in the file under any of its names."""
    tensors, uncast = _tensors_for(state, read_checkpoint(path), path)
    weights, aliases = in_file(tensors, device), dict[Any, list[str]]()
    for name, tensor in state.items():
        aliases.setdefault(tensor, []).append(name)
    sources, missing, used = [], [], set[str]()
    for tensor, names in aliases.items():
        saved = {
            name: key for name in names if (key := next(filter(weights.__contains__, _spellings(model, name)), ""))
        }
        if not saved:
            missing.append(names[0])
            continue
        used.update(saved.values())
        for name, key in saved.items():
            if weights[key].shape != tensor.shape:
                shapes = f"{weights[key].shape}, but the model's {name} has {tuple(tensor.shape)}"
                raise ShapeError(f"{path}: tensor {key!r} has shape {shapes}")
        ties = _ties(names, saved, weights)
        if len(ties) > 1 and _share_a_place(model, ties.values()):
            raise FileFormatError(
                f"{path} has different values for {some(list(ties))}, which are one tensor of a shared module"
            )
        sources += [Source(tie, weights[key], tensors[key].is_quantized, key in uncast) for key, tie in ties.items()]
    unused = [key for key in weights if key not in used]
    if missing:
        hint = f"; it has {some(unused)}, so they may have been saved under other names" if unused else ""
        raise FileFormatError(f"{path} lacks {len(missing)} of the model's tensors: {some(missing)}{hint}")
    if unexpected := _unexpected(model, state, [key for key in unused if key not in uncast]):
        warn(RuntimeWarning(f"the model has no place for {len(unexpected)} tensors of {path}: {some(unexpected)}"))
    return sources


def owner_of(model: Any, name: str) -> tuple[Any, str]:
    """The module that holds a tensor of the model's state, and the tensor's name in it."""
    path, _, own = name.rpartition(".")
    return model.get_submodule(path), own


def _tensors_for(
    state: Mapping[str, Any], listing: Listing, path: str
) -> tuple[Mapping[str, quantized.Tensor], set[str]]:
    """The checkpoint's tensors as the model takes them, and the names of those that no cast applies to."""
    joined = quantized.join(listing)
    for name in joined.unscaled:  # these are of use only to a model that stores them the same way
        if name not in state or dtypes.resolve(state[name].dtype) is not listing.tensors[name].layout.dtype:
            raise FileFormatError(f"{path}: {joined.warning}")
    uncast = joined.unscaled | joined.for_activations
    model_has_scales = not state.keys().isdisjoint(listing.tensors.keys() - joined.tensors.keys())
    if not model_has_scales:
        return joined.tensors, uncast
    parts = {name for name, each in listing.tensors.items() if joined.tensors.get(name) is not each}
    return listing.tensors, uncast | parts


def _spellings(model: Any, name: str) -> Iterator[str]:
    """In transformers, a model with a head and one without share their checkpoints."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for own in name, *(name.removesuffix(new) + old for new, old in _OLD_NAMES.items() if name.endswith(new)):
        yield from (own, own.removeprefix(prefix), prefix + own)


def _ties(names: list[str], saved: Mapping[str, str], weights: Mapping[str, DeviceAddress]) -> dict[str, list[str]]:
    """The names of one tied tensor, by the checkpoint's key for their values. Those that it lacks go with the first."""
    ties: dict[str, list[str]] = {next(iter(saved.values())): [name for name in names if name not in saved]}
    for name, key in saved.items():
        same = (other for other in ties if other == key or _are_equal(weights[other], weights[key]))
        ties.setdefault(next(same, key), []).append(name)
    return ties


def _share_a_place(model: Any, ties: Iterable[list[str]]) -> bool:
    """Whether two of them name the same tensor of a module that the model has twice. Those cannot be untied."""
    places = [place for names in ties for place in {owner_of(model, name) for name in names}]
    return len(set(places)) < len(places)


def _are_equal(a: DeviceAddress, b: DeviceAddress) -> bool:
    """In their bits, as they are read. They have one shape."""
    if not a.ndim or not a.size:
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    rows = max(_COMPARED_AT_ONCE * len(a) // a.size, 1)
    pieces = (slice(start, start + rows) for start in range(0, len(a), rows))
    return all(np.asarray(a[piece]).tobytes() == np.asarray(b[piece]).tobytes() for piece in pieces)


def _unexpected(model: Any, state: Mapping[str, Any], unused: Iterable[str]) -> list[str]:
    """Without the buffers that the model computes itself, and what a model of transformers says to ignore."""
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers() if name not in state}
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return [
        key
        for key in unused
        if key.rpartition(".")[2] not in computed and not any(re.search(pattern, key) for pattern in ignored)
    ]
