"""The tensors of one file, whichever kind it is. Content decides before the name does."""

from __future__ import annotations

import os
import stat
from dataclasses import replace
from pathlib import Path

from devaddr.dtypes import DType
from devaddr.errors import Error, FileFormatError, naming_file, printable
from devaddr.files import atb, cann, mindspore, npy, pytorch, quantized
from devaddr.files.checkpoints import Listing, Scaled, Stored, read_checkpoint
from devaddr.files.found import Found, Hints, Place, dense
from devaddr.files.kinds import other_kind
from devaddr.files.safetensors import Entry
from devaddr.layout.format import PLAIN
from devaddr.layout.layout import device_layout
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import FLOAT32, Parts

_NO_HINTS = Hints()


def read_file(path: str, hints: Hints = _NO_HINTS, name: str | None = None) -> tuple[list[Found], bool]:
    """Its tensors, and whether it is a kind of file that holds just one. `name` is what it was meant to be called."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise FileFormatError(f"{path}: not a regular file")
    with open(path, "rb", buffering=0) as stream, naming_file(path):
        try:
            found = _read(stream.fileno(), path, name or os.path.basename(path), hints)
        except Error as error:
            if not str(error).startswith(printable(path)):
                error.args = (f"{path}: {error}",)
            raise error if isinstance(error, FileFormatError) else FileFormatError(*error.args) from None
    return ([found], True) if isinstance(found, Found) else (found, False)


def _read(descriptor: int, path: str, name: str, hints: Hints) -> Found | list[Found]:
    size, start = os.fstat(descriptor).st_size, os.pread(descriptor, 16, 0)
    named, suffix = mindspore.parse_name(name), Path(name).suffix.lower()
    place = named.place if named else Place(Path(name).stem)
    length = int.from_bytes(start[:8], "little")
    if start.startswith(npy.MAGIC) or suffix == ".npy":
        return _array(descriptor, path, place, named, hints)
    if start.startswith(atb.MAGIC):
        return atb.read_tensor(descriptor, path, place).hinted(hints)
    if start.startswith(pytorch.MAGIC) and (suffix in pytorch.SUFFIXES or pytorch.is_archive(descriptor)):
        _refuse(hints, "it describes its tensors")
        return pytorch.read_tensors(descriptor, path, place)
    if suffix in (".safetensors", ".json") or (start[8:10] == b'{"' and length < size):
        listing = read_checkpoint(path)
        _refuse(hints, "it describes its tensors")
        return in_checkpoint(listing, hints)
    if named and named.dims is not None and (dtype := hints.dtype or named.dtype):
        dims = () if named.dims == (0,) and size else named.dims  # as early MindSpore spells a scalar
        found = dense(path, place, dims, dtype, 0, size).labelled(named.format)
        return replace(found, order=named.time).hinted(hints)
    if cann.NAME.fullmatch(name):
        return _operator(descriptor, path, hints)
    if hints.shape is not None and (dtype := hints.dtype or (named.dtype if named else None)):
        format = hints.format or PLAIN
        return dense(path, place, format.device_shape(hints.shape, dtype), dtype, 0, size).laid_out(format, hints.shape)
    try:
        return _operator(descriptor, path, hints)
    except Error:
        if kind := other_kind(descriptor, name):
            raise FileFormatError(kind) from None
        need = "give --shape" if hints.shape is None else "their dtype is missing"
        raise npy.UntypedError(
            f"its {size} bytes are not .npy, safetensors or an operator dump; if they are raw, {need}"
        ) from None


def _array(descriptor: int, path: str, place: Place, named: mindspore.Named | None, hints: Hints) -> Found:
    try:
        header = npy.read_header(descriptor, path, None if hints.loose else hints.dtype)
    except npy.UntypedError:
        header = npy.read_header(descriptor, path, hints.dtype or (named and named.dtype))
    layout, entry, metadata, ours, scaled = header
    if ours:
        _refuse(hints, "it has metadata after the array")
        found = _recorded(Found(path, place, layout, entry, metadata=metadata))
        return _with_parts(found, scaled) if scaled else found
    found, typed = Found(path, place, layout, entry), named or mindspore.parse_tensor_dump(os.path.basename(path))
    if typed and not hints.dtype:
        found = as_before_widening(found, typed.dtype)
    return (replace(found, order=named.time).labelled(named.format) if named else found).hinted(hints)


def _with_parts(found: Found, layout: ScaledLayout) -> Found:
    """Its entry is the image of these parts."""
    parts = {
        name: Found(found.path, found.place, part, Entry(part, found.entry.offset + layout.offsets[name], part.nbytes))
        for name, part in layout.parts.named().items()
    }
    return replace(found, scaled=(layout.scaling, Parts(**parts)))


def as_before_widening(found: Found, dtype: DType | None) -> Found:
    """As a tensor of `dtype`, if a .npy file would hold that type as the one that was found."""
    if dtype is None or npy.stored_as(device_layout((), dtype, PLAIN), raw=False).dtype is not found.layout.dtype:
        return found
    return replace(found, layout=device_layout(found.layout.shape, dtype, PLAIN))


def _recorded(found: Found) -> Found:
    """With the place and the order that its metadata gives."""
    texts = found.metadata
    numbers = {key: int(text) for key, text in texts.items() if text.isdecimal() and len(text) <= 20}
    slot, graph, step, rank = (numbers.get(key, 0) for key in ("slot", "graph", "step", "rank"))
    # A dump that was given a file name goes by it: many addresses can have one name.
    name = texts.get("name", found.place.name) if "order" in numbers or "~" in found.place.name else found.place.name
    return replace(found, place=Place(name, slot, texts.get("io", ""), graph, step, rank), order=numbers.get("order"))


def place_metadata(place: Place, order: int) -> dict[str, str]:
    """What makes a .npy file part of a run."""
    return {key: str(value) for key, value in place._asdict().items()} | {"order": str(order)}


def in_checkpoint(listing: Listing, hints: Hints) -> list[Found]:
    joined = quantized.join(listing, foreign=not hints.raw)

    def found(name: str, tensor: Stored | Scaled) -> Found:
        if isinstance(tensor, Scaled):
            parts = tensor.parts.map(lambda part: found(name, part))
            real = device_layout(parts.values.layout.shape, FLOAT32, PLAIN)
            return replace(parts.values, layout=real, region=None, scaled=(tensor.scaling, parts))
        layout, region = tensor
        entry = Entry(layout, region.offset, region.nbytes)
        plain = Found(
            region.name, Place(name), layout, entry, None, listing.metadata, in_checkpoint=True, region=region
        )
        if name in joined.unscaled:
            return replace(plain, role="unscaled", warning=joined.warning)
        return replace(plain, role="for activations") if name in joined.for_activations else plain

    return [found(name, tensor) for name, tensor in joined.tensors.items()]


def _operator(descriptor: int, path: str, hints: Hints) -> list[Found]:
    """A shape is for the tensors that lack one and that it fits."""
    tensors = cann.read_operator(descriptor, path)
    return [found.labelled(found.blocked, hints.shape) if found.blocked else found for found in tensors]


def _refuse(hints: Hints, reason: str) -> None:
    if hints.given and not hints.loose:
        raise FileFormatError(f"{reason}, so it takes no shape, dtype or format; those are for .npy and raw files")
