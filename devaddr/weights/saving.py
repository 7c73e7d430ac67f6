"""`save_weights`: addresses and arrays to a safetensors file, or to shards."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from devaddr import dtypes
from devaddr.address import DeviceAddress, end_of, layout_of
from devaddr.dtypes import STRING
from devaddr.errors import ArgumentError, naming
from devaddr.files import safetensors, shards
from devaddr.files.atomic import PathLike, replacing
from devaddr.files.checkpoints import INDEX_SUFFIX, MODEL, is_safetensors
from devaddr.files.safetensors import Planned
from devaddr.layout.format import PLAIN, InferredFormat
from devaddr.layout.layout import device_layout
from devaddr.runtime.memory import PlainFile
from devaddr.runtime.signals import allow_interrupt, uninterrupted
from devaddr.runtime.storage import View
from devaddr.transfer import host, raw, strings
from devaddr.transfer.copying import copy_now
from devaddr.transfer.entries import destination
from devaddr.transfer.scaled.parts import layout_for
from devaddr.transfer.scaled.view import ScaledView
from devaddr.weights.loading import Loaded
from devaddr.weights.opening import Weights


class _Tensor(NamedTuple):
    planned: Planned
    source: View


@uninterrupted
def save_weights(
    path: PathLike,
    addresses: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Write a dict of addresses or host arrays to safetensors, as they lie, so that loading them converts nothing.

    It waits for their pending writes, and leaves offloaded data where it is. With `max_shard_bytes`, it writes shards
    and an index, named after `path` as Hugging Face names them. The checkpoint appears whole or not at all. `metadata`
    is by default that of the checkpoint, if `addresses` is what `open_weights` or `load_weights` returned.
    """
    if not isinstance(addresses, Mapping):
        raise ArgumentError(f"expected a dict of addresses by name, not {type(addresses).__name__}")
    if metadata is None:
        metadata = addresses.metadata if isinstance(addresses, Weights | Loaded) else {}
    safetensors.check_metadata(metadata)
    tensors = {}
    for name, value in addresses.items():
        with naming("tensor", name):
            tensors[name] = _as_tensor(value)
    if max_shard_bytes is not None and not _is_size(max_shard_bytes):
        raise ArgumentError(f"max_shard_bytes={max_shard_bytes!r} is not a positive number of bytes")
    target = os.fsdecode(path)
    if target.endswith(INDEX_SUFFIX):
        target, max_shard_bytes = target.removesuffix(INDEX_SUFFIX), max_shard_bytes or shards.DEFAULT_SHARD
    elif target.endswith(os.sep) or os.path.isdir(target) or (max_shard_bytes and not is_safetensors(target)):
        os.makedirs(target, exist_ok=True)
        target = os.path.join(target, MODEL)
    if max_shard_bytes is None:
        _write(target, tensors, metadata)
        shards.remove_old_shards(target)
        return
    shards.write_sharded(
        target,
        {name: tensor.planned for name, tensor in tensors.items()},
        max_shard_bytes,
        lambda shard, names: _write(shard, {name: tensors[name] for name in names}, metadata),
    )


def _is_size(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 1


def _as_tensor(value: Any) -> _Tensor:
    if isinstance(value, DeviceAddress):
        view, layout = end_of(value), layout_of(value)
        if isinstance(view, ScaledView):
            return _Tensor(Planned.of(layout_for(view, layout)), view)
        # Other readers ignore formats. If the user never chose this one, they would get permuted values unawares.
        stored = layout.plain if isinstance(layout.format, InferredFormat) else layout
        return _Tensor(Planned.of(stored, view.layout.nbytes), view)
    array = np.asarray(host.as_array(value))
    if strings.holds_strings(array):
        image = raw.host_view(strings.encode(array))
        return _Tensor(Planned(device_layout(array.shape, STRING, PLAIN), image.layout.nbytes), image)
    layout = device_layout(array.shape, dtypes.resolve(array.dtype), PLAIN)
    return _Tensor(Planned.of(layout), host.view(array, array.shape, None, layout.dtype, "the array"))


def _write(path: str, tensors: Mapping[str, _Tensor], metadata: Mapping[str, str]) -> None:
    header, offsets = safetensors.write_header({name: tensor.planned for name, tensor in tensors.items()}, metadata)
    with replacing(path) as descriptor:
        file = PlainFile(descriptor, path)
        file.write(0, np.frombuffer(header, np.uint8))
        for name, (planned, source) in tensors.items():
            allow_interrupt()
            target = destination(file, offsets, name, planned)
            if type(source) is View and source.layout.in_c_order and source.layout.same(target.layout):
                source, target = source.as_bytes(), target.as_bytes()  # so that padding is copied as it is
            with naming("tensor", name):
                copy_now(target, source, "ignore")
        # Nothing is written of an empty tensor, though it may have a tensor scale.
        os.ftruncate(descriptor, len(header) + sum(tensor.planned.nbytes for tensor in tensors.values()))
