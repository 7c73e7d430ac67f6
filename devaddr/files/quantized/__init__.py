"""Quantized checkpoints: which of their tensors are the parts of one weight."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from devaddr.errors import Error, FileFormatError, naming, some
from devaddr.files.checkpoints import SHARD, Listing, Scaled, Stored
from devaddr.files.quantized.config import read_quantization
from devaddr.files.quantized.conventions import UnknownSchemeError, weights_of
from devaddr.files.safetensors import part_name
from devaddr.layout.layout import Layout
from devaddr.layout.scaling import Parts

Tensor: TypeAlias = Stored | Scaled

_SCALE = re.compile(r"scale|a(bs)?max|SCB|zero_point|zeros|g_idx|weight_shape", re.IGNORECASE)
_VALUES = re.compile(r"weight|blocks|packed|kernel|^values$|^W_q$", re.IGNORECASE)
_FOR_ACTIVATIONS = re.compile(
    r"((^|\.)([kvq]|kv|prob)|(^|[._])(input|output|act|activation)(_global)?)_(scale|zero_point)$"
)


class Joined(NamedTuple):
    tensors: dict[str, Tensor]
    for_activations: set[str]  # scales that play no part in a weight. A cast leaves them alone
    unscaled: set[str]  # parts of weights that could not be joined. A cast leaves them alone too
    warning: str  # why those could not


def _as_saved(listing: Listing) -> dict[str, Tensor]:
    """The scaled tensors of our own files, and all others as they are."""
    joined: dict[str, tuple[Tensor, list[str]]] = {}
    for name, (scaling, parts) in listing.scaled.items():
        names = {part: part_name(name, part) for part in parts}
        if lost := [each for each in names.values() if each not in listing.tensors]:
            raise FileFormatError(f"the scaled tensor {name!r} of {listing.folder or '.'} lacks {some(lost)}")
        stored = Parts(**{part: listing.tensors[each] for part, each in names.items()})
        with naming(f"{stored.values.region.name}: tensor", name):
            joined[name] = Scaled(scaling, stored).checked(), list(names.values())
    return _replaced(listing.tensors, joined)


def join(listing: Listing, foreign: bool = True) -> Joined:
    """Our own scaled tensors; and if `foreign`, the weights of other tools too, by the config in their folder."""
    tensors = _as_saved(listing)
    plain = {name: each for name, each in tensors.items() if isinstance(each, Stored)}
    layouts = {name: each.layout for name, each in plain.items()}
    is_narrow = len(plain) < len(tensors) or any(map(_may_be_quantized, layouts.values()))
    if not foreign or not (is_narrow or any("_scale" in name for name in plain)):
        return Joined(tensors, set(), set(), "")
    config, joined = read_quantization(listing.folder), dict[str, tuple[Tensor, list[str]]]()
    cause = "the config does not describe them, or a part is missing" if config else "no config.json describes them"
    try:
        for name, module, read in weights_of(plain, config) if config else ():
            try:
                joined[name] = read(module), module.taken
            except UnknownSchemeError as error:
                cause = str(error)
            except Error as error:
                raise FileFormatError(f"{module.path}: the quantized weight {name!r}: {error}") from None
    except UnknownSchemeError as error:
        cause = str(error)
    tensors = _replaced(tensors, joined)
    left = {name: layout for name, layout in layouts.items() if name in tensors and name not in joined}
    for_activations = {name for name in left if (config or is_narrow) and _FOR_ACTIVATIONS.search(name)}
    names = unscaled(left)
    if config or _is_one_shard_of_several(listing):
        names |= _lone_parts(left)
    if config and not joined:
        names |= _narrow_modules(left)
    names -= for_activations
    return Joined(tensors, for_activations, names, unscaled_warning(names, cause))


def unscaled_warning(names: set[str], cause: str) -> str:
    return f"found what seem to be parts of quantized weights ({some(sorted(names))}), but {cause}" if names else ""


def _is_one_shard_of_several(listing: Listing) -> bool:
    files = {os.path.basename(stored.region.name) for stored in listing.tensors.values()}
    shard = SHARD.fullmatch(files.pop()) if len(files) == 1 else None
    return bool(shard and int(shard["count"]) > 1)


def _replaced(tensors: Mapping[str, Tensor], joined: Mapping[str, tuple[Tensor, list[str]]]) -> dict[str, Tensor]:
    """Each joined tensor takes the place of the first of its parts."""
    owners, result = {part: name for name, (_, parts) in joined.items() for part in parts}, dict[str, Tensor]()
    for name, tensor in tensors.items():
        if name in joined and name not in owners:
            raise FileFormatError(f"{name!r} is in the checkpoint twice: whole, and as {some(joined[name][1])}")
        result.setdefault(owners.get(name, name), joined[owners[name]][0] if name in owners else tensor)
    return result


def _may_be_quantized(layout: Layout) -> bool:
    dtype, rank = layout.dtype, len(layout.shape)
    if dtype.kind == "float":
        return dtype.bits <= 8
    return dtype.kind == "int" and dtype.bits <= 32 and rank >= (1 if dtype.bits <= 8 else 2)


def _modules(names: Iterable[str]) -> list[dict[str, str]]:
    """The tensors of each module, with what follows the module's name: `a.b.weight_scale` has `weight_scale`."""
    # bitsandbytes has `weight.absmax`, and ModelOpt `weight_quantizer._amax`.
    parents = {name: re.sub(r"(^|\.)(weight(_quantizer)?\..*|[^.]*)$", "", name) for name in names}
    modules: dict[str, dict[str, str]] = {parent: {} for parent in parents.values()}
    for name, parent in parents.items():
        module = name if name in modules else parent  # `w` belongs with `w.scale`
        modules[module][name] = name.removeprefix(module).lstrip(".")
    return list(modules.values())


def unscaled(tensors: Mapping[str, Layout]) -> set[str]:
    """Narrow values with scales beside them: `weight` with any scale of its module, or `w` with `w_scale`."""
    found = set()
    for leaves in _modules(tensors):
        scales = [name for name, leaf in leaves.items() if _SCALE.search(leaf)]
        for name, leaf in leaves.items():
            if name in scales or not _may_be_quantized(tensors[name]):
                continue
            if own := [scale for scale in scales if _is_values(leaf, tensors[name]) or leaf in leaves[scale]]:
                found |= {name, *own}
    return found


def _is_values(leaf: str, layout: Layout) -> bool:
    """Narrow integers may also be a mask or a table, so those need the name of a weight."""
    return _may_be_quantized(layout) and (layout.dtype.is_float or bool(_VALUES.search(leaf)))


def _lone_parts(tensors: Mapping[str, Layout]) -> set[str]:
    """Values, and scales of weights, whether or not the other is there."""
    return {
        name
        for leaves in _modules(tensors)
        for name, leaf in leaves.items()
        if _is_values(leaf, tensors[name]) or (_SCALE.search(leaf) and _VALUES.search(leaf)) or "_scale_inv" in leaf
    }


def _narrow_modules(tensors: Mapping[str, Layout]) -> set[str]:
    """All but the bias of each module that has a narrow tensor. An unknown scheme may call its parts anything."""
    modules = ([name for name, leaf in leaves.items() if leaf != "bias"] for leaves in _modules(tensors))
    return {name for names in modules if any(_may_be_quantized(tensors[each]) for each in names) for name in names}
