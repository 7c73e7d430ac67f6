"""A checkpoint in the page cache as the source of a conversion: it is read through its mapping, with no staging."""

from __future__ import annotations

import mmap

from devaddr.layout.plan import Plan, window
from devaddr.runtime.checkpoint import Checkpoint, Region
from devaddr.runtime.memory import FileMemory, HostMemory
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import View

WINDOW = 16 << 20  # bytes of a checkpoint that count as our resident memory at a time


def pages_of(memory: Memory, nbytes: int) -> HostMemory | None:
    if isinstance(memory, FileMemory) and isinstance(memory.file, Region):
        return memory.file.cached_pages(memory.offset, nbytes)
    return None


def unordered_pages_of(view: View) -> HostMemory | None:
    """Those of a small view, for a reader that is no operation. A checkpoint is never written, so it needs no order."""
    storage, nbytes = view.storage, view.stop - view.start
    if not 0 < nbytes <= WINDOW or type(view) is not View:
        return None
    if not storage.device:
        return pages_of(view.memory, nbytes)
    # An earlier write has replaced the region by now, or has failed, or is still pending.
    if storage.tier != "file" or storage.operations or storage.faults() or storage.file_is_stale:
        return None
    return pages_of(FileMemory(storage.file, view.start), nbytes)


def unmap_and_check(pages: HostMemory, nbytes: int) -> None:
    """Unmap pages that were read, and raise if the file changed meanwhile."""
    assert isinstance(pages.owner, Checkpoint)
    pages.owner.advise(mmap.MADV_DONTNEED, pages.pointer, nbytes)
    pages.owner.check()


def convert(pipeline: Pipeline, whole: Plan, dst: Memory, src: Memory, saturate: bool) -> None:
    """`Pipeline.convert`, which goes over the pages of a checkpoint one window at a time."""
    if not isinstance(src, HostMemory) or not isinstance(src.owner, Checkpoint) or not whole.size:
        pipeline.convert(whole, dst, src, saturate)
        return
    start, stop = whole.source_range
    if stop - start <= WINDOW or whole.repeats_source:
        pipeline.convert(whole, dst, src, saturate)
        unmap_and_check(src.at(start), stop - start)
        return
    if whole.has_zeros:
        pipeline.convert(whole.only_zeros, dst, dst)
    for at in range(start, stop, WINDOW):
        end = min(at + WINDOW, stop)
        pipeline.convert(window(whole, "src", at, end), dst, src.at(at), saturate)
        unmap_and_check(src.at(at), end - at)
