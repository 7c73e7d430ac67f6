"""`load_dump`: the inverse of `DeviceAddress.dump`."""

from __future__ import annotations

import os

from devaddr._core import Storage
from devaddr.address import DeviceAddress, address_of, end_of, new_address
from devaddr.errors import FileFormatError, naming_file
from devaddr.files import npy
from devaddr.files.atomic import PathLike
from devaddr.runtime import registry
from devaddr.runtime.memory import FileMemory, PlainFile
from devaddr.runtime.registry import DeviceLike
from devaddr.transfer import dumping, raw
from devaddr.transfer.copying import copy_now
from devaddr.transfer.scaled.parts import in_image


def load_dump(path: PathLike, *, device: DeviceLike = None) -> DeviceAddress:
    """An address with the shape, dtype, format, name and bytes of a dump, or with the array of any .npy file.

    As for `dump`, the suffix may be left out. Nothing is unpickled, and a damaged file is a `FileFormatError`.
    """
    target, name = registry.state(device), os.fspath(path)
    if not os.path.isfile(name) and os.path.isfile(f"{name}.npy"):
        name += ".npy"
    if os.path.exists(name) and not os.path.isfile(name):
        raise FileFormatError(f"{name}: not a regular file")
    with open(name, "rb", buffering=0) as stream, naming_file(name):
        try:
            layout, entry, metadata, _, scaled = npy.read_header(stream.fileno(), name)
        except npy.UntypedError as error:
            raise FileFormatError(f"{error}; `devaddr convert --from-dtype` can name the type") from None
        file = PlainFile(stream.fileno(), name)
        if scaled:
            address = new_address(target, scaled, metadata.get("name"))
            copy_now(end_of(address), in_image(FileMemory(file, entry.offset), scaled), "ignore")
            return address
        storage = Storage(target, entry.nbytes_as(layout), metadata.get("name"))
        view = raw.whole(storage, layout)
        copy_now(view, dumping.in_file(file, entry, layout), "ignore")
    storage.exposed = entry.layout is layout  # a raw dump brings its padding as it was
    return address_of(view, layout, storage.name)
