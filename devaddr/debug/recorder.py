"""`Recorder`: the tensors of a run, captured as it goes."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Container, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self

from devaddr import dtypes
from devaddr.address import DeviceAddress
from devaddr.debug import journal
from devaddr.debug.frameworks import named_parts, on_host
from devaddr.debug.opening import open_run
from devaddr.debug.runs import Item, Run, in_order
from devaddr.debug.statistics import Stats, measure
from devaddr.debug.values import IN_MEMORY, Values, as_source, new_memory
from devaddr.debug.watching import Watcher
from devaddr.debug.writer import Write, Writer
from devaddr.dtypes import STRING, Array, DType, DTypeLike
from devaddr.errors import ArgumentError, DTypeError, Error, StateError, warn
from devaddr.files.atomic import PathLike
from devaddr.files.detect import place_metadata, read_file
from devaddr.files.found import Hints, Place
from devaddr.files.names import file_stem
from devaddr.layout.layout import Layout
from devaddr.names import name_filter
from devaddr.runtime.storage import View
from devaddr.runtime.threads import Lock
from devaddr.transfer import dumping, raw
from devaddr.transfer.copying import copy_later, copy_now
from devaddr.transfer.exchange import integer

_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "RANK_ID",
    "SLURM_PROCID",
)


class NotRecordedError(Error, KeyError):
    """`get` was asked for a tensor that the recorder does not have."""


class Recorder:
    """Keeps each tensor as it is when `record` is called: in `directory`, or else its latest value in memory.

    `names` are globs or compiled regular expressions, and `steps` is a step number, a collection of them or a
    function of one. `stats_only` keeps `Stats` and no values, `raw` writes the device bytes, and
    `keep_previous` allows `get(previous=True)`. Files are written in the background, and a failure is raised by
    a later call. A directory that holds this rank's run already is refused.
    """

    def __init__(
        self,
        directory: PathLike | None = None,
        *,
        names: str | re.Pattern[str] | Iterable[str | re.Pattern[str]] | None = None,
        steps: int | Iterable[int] | Callable[[int], bool] | None = None,
        stats_only: bool = False,
        raw: bool = False,
        keep_previous: bool = False,
    ) -> None:
        self._wants_name, self._wants_step = name_filter(names), _step_filter(steps)
        self._stats_only, self._raw, self._keep_previous = stats_only, bool(raw), keep_previous
        self._rank, self._step, self._order, self._closed = _rank(), 0, 0, False
        self._folder = None if directory is None else Path(directory).absolute() / f"rank_{self._rank}"
        if self._folder:
            journal.start(self._folder)
        self._kept: dict[tuple[str, int, int], dict[int, Write]] = {}  # by step, the latest last
        self._watcher: Watcher | None = None
        self._warned = False
        self._lock, self._writer = Lock(), Writer(IN_MEMORY)

    def record(
        self,
        x: Any,
        name: str | None = None,
        *,
        slot: int = 0,
        graph: int = 0,
        force: bool = False,
        dtype: DTypeLike = None,
    ) -> bool:
        """Capture an address, an array or a tensor of PyTorch or MindSpore, and return whether it was.

        It is not if a filter leaves it out, or if this step has it already and `force` is not set, which warns
        once. The tensors of a tuple take the slots from `slot` on, and those of a dict are named `name[key]`.
        `dtype` is the precision that the values had before they were widened; they are rounded to it.
        """
        name = x.name if name is None and isinstance(x, DeviceAddress) else name
        if not isinstance(name, str):
            raise ArgumentError(f"a tensor needs a name, its address's or one given here, not {name!r}")
        parts = list(named_parts(x, name, integer("slot", slot)))
        graph, narrow = integer("graph", graph), None if dtype is None else dtypes.resolve(dtype)
        with self._lock:
            self._check_open()
            kept = [self._capture(tensor, (part, at, graph), name, force, narrow) for part, at, tensor in parts]
            return any(kept)

    def watch(self, model: Any, *, backward: bool = False) -> None:
        """Record the output of every submodule of a PyTorch or MindSpore model, at every call, until `close`.

        With `backward`, the gradients of their outputs, inputs and parameters are recorded too.
        """
        with self._lock:
            self._check_open()
            self._watcher = self._watcher or Watcher(self._capture_watched)
            self._watcher.watch(model, bool(backward))

    def _capture_watched(self, x: Any, name: str, slot: int, module: str) -> None:
        with self._lock:
            if not (self._closed or self._belongs_to_parent):  # hooks outlive both a close and a fork
                self._capture(x, (name, slot, 0), module, False, None)

    def _capture(self, x: Any, key: tuple[str, int, int], whole: str, force: bool, dtype: DType | None) -> bool:
        """`whole` names the structure or the module that `x` is part of, which the filter may select too."""
        name = key[0]
        history = self._kept.get(key, {})
        if not (self._wants_step(self._step) and (self._wants_name(name) or self._wants_name(whole))):
            return False
        if self._step in history and not force:
            self._warn_of_repeat(name)
            return False
        x = x if dtype is None else _narrowed(x, dtype)
        source, layout = as_source(x)
        place, nbytes = Place(name, key[1], "", key[2], self._step, self._rank), source.layout.nbytes
        self._writer.make_room(nbytes)
        if nbytes > IN_MEMORY and (self._folder or self._stats_only):  # too large to snapshot, so it is written now
            write = Write().finish(self._keep(place, self._order, source, layout, partial(Values.of, x)))
        else:
            keep = partial(self._keep_snapshot, place, self._order, _snapshot(source, layout))
            write = self._writer.submit(keep, nbytes)
        earlier = [(step, kept) for step, kept in history.items() if step < self._step and self._keep_previous]
        self._kept[key] = dict([*earlier[-1:], (self._step, write)])
        self._order += 1
        return True

    def step(self) -> int:
        """Go on to the next step, and return its number. The first is 0."""
        with self._lock:
            self._check_open()
            self._step += 1
            if self._watcher:
                self._watcher.next_step()
            return self._step

    def get(self, name: str, *, slot: int = 0, graph: int = 0, previous: bool = False) -> Array | Stats:
        """The latest value or statistics of a tensor; with `previous`, the latest from before this step.

        One that was not recorded is a `KeyError`.
        """
        if previous and not self._keep_previous:
            raise StateError("previous=True needs Recorder(keep_previous=True)")
        with self._lock:
            history = self._kept.get((name, slot, graph), {})
            kept = [write for step, write in history.items() if not previous or step < self._step]
        if not kept:
            when = " before this step" if previous else ""
            raise NotRecordedError(f"{name!r} (slot {slot}, graph {graph}) was not recorded{when}")
        item = kept[-1].result()
        values = item.values()
        return values.array() if values else item.stats()

    def close(self) -> None:
        """Stop watching, wait until everything is written, and raise what failed. `get` still works afterwards."""
        with self._lock:
            self._closed = True
            if self._watcher:
                self._watcher.close()
            self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _run(self) -> Run:
        with self._lock:
            self._writer.flush()
            if self._folder:
                return open_run(str(self._folder), Hints())
            return Run(in_order(write.result() for history in self._kept.values() for write in history.values()))

    def _warn_of_repeat(self, name: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"step {self._step} has {name!r} already, so this value is dropped, as later repeats will be"
            warn(RuntimeWarning(f"{message}; call step() in between, or pass another slot or force=True"))

    @property
    def _belongs_to_parent(self) -> bool:
        """Whether its directory belongs to the process that this one was forked from."""
        return self._writer.inherited and self._folder is not None

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("the recorder was closed")
        if self._belongs_to_parent:
            raise StateError(
                f"this process was forked from the one that records to {self._folder}; "
                "make a new Recorder here, with another directory or RANK"
            )

    def _keep_snapshot(self, place: Place, order: int, snapshot: Callable[[], Values]) -> Item:
        values = snapshot()
        layout, stored, memory = values.layout, values.stored, values.memory
        return self._keep(place, order, View.of(memory, stored), layout, partial(Values, layout, stored, memory))

    def _keep(self, place: Place, order: int, source: View, layout: Layout, values: Callable[[], Values]) -> Item:
        item = Item(place, order, measure(values()) if self._stats_only else values)
        if self._folder and self._stats_only:
            journal.append(self._folder, item)
        elif self._folder:
            port = f"#{place.slot}.{place.graph}" if place.slot or place.graph else ""
            path = self._folder / f"step_{place.step}" / f"{file_stem(place.name)}{port}.npy"
            path.parent.mkdir(exist_ok=True)
            dumping.write(path, source, layout, self._raw, place_metadata(place, order))
            item = Item(place, order, partial(_reopened, str(path)))
        return item


def recorded_run(recorder: Recorder) -> Run:
    """The tensors that the recorder has captured so far."""
    return recorder._run()


def _narrowed(x: Any, dtype: DType) -> Any:
    x = on_host(x)
    own = as_source(x)[1].dtype
    if own is dtype or (dtype.is_float and not own.is_float):  # such as the token ids beside the floats of a tuple
        return x
    if dtype.bits >= own.bits or dtype.kind != own.kind:
        raise DTypeError(f"{own} values cannot have been widened from {dtype}; dtype= names a narrower {own.kind} type")
    if isinstance(x, DeviceAddress):
        return x.to(dtype=dtype, overflow="raise")
    return DeviceAddress.from_host(x, dtype, device="cpu", overflow="raise")


def _snapshot(source: View, layout: Layout) -> Callable[[], Values]:
    """Start a copy, and return a function that waits for it. An address orders its later writes after the copy."""
    stored = source.layout if layout.dtype is STRING else layout
    memory = new_memory(stored.nbytes)
    if not source.storage.device:
        copy_now(View.of(memory, stored), source, "ignore", fresh=True)
        return partial(Values, layout, stored, memory)
    task = copy_later(*raw.image_ends(memory, source), "ignore", source.storage.device.default_timeline, fresh=True)

    def finished() -> Values:
        task.wait()
        return Values(layout, stored, memory)

    return finished


def _reopened(path: str) -> Values:
    (found,), _ = read_file(path)
    return Values.in_file(found)


def _rank() -> int:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return int(group.get_rank())
    return next((int(text) for name in _RANK_VARIABLES if (text := os.environ.get(name, "")).isdecimal()), 0)


def _step_filter(steps: Any) -> Callable[[int], bool]:
    if steps is None or callable(steps):
        return steps or (lambda step: True)
    listed = steps if isinstance(steps, Iterable) else [steps]
    chosen: Container[int] = steps if isinstance(steps, range) else {integer("a step", step) for step in listed}
    return chosen.__contains__
