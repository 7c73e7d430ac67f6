"""`ScaledTransfer`: a copy with a scaled tensor at one end or at both. One operation holds all their parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from devaddr import dtypes
from devaddr._core import Block
from devaddr.dtypes import Array, Overflow
from devaddr.errors import CastOverflowError, CastOverflowWarning, StateError
from devaddr.layout.scaling import FLOAT32, Parts, block_of, check_rule
from devaddr.layout.views import broadcast, without_repeats
from devaddr.runtime.operation import Mode, Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory
from devaddr.runtime.storage import NO_VIEW, View
from devaddr.runtime.task import PendingWarning
from devaddr.runtime.timeline import Timeline
from devaddr.transfer import overflow as overflows
from devaddr.transfer.hold import Hold
from devaddr.transfer.route import Route, converts, may_overlap
from devaddr.transfer.scaled.conversion import Conversion, finds_scales_at_once, has_kernels, on_host
from devaddr.transfer.scaled.view import ScaledView, restrided
from devaddr.transfer.snapshot import snapshot_memory
from devaddr.transfer.transfer import Drafts

_NVFP4_RANGE = np.float32(6 * 448)  # the largest value times the largest scale


def part_pairs(dst: View, src: View) -> list[tuple[View, View]] | None:
    """The parts to copy as they are, if the two ends are scaled alike."""
    if not (isinstance(dst, ScaledView) and isinstance(src, ScaledView) and dst.alone and src.alone):
        return None
    (ours, written), (theirs, read), shape = dst.alone, src.alone, dst.layout.shape
    if ours.rule != theirs.rule or block_of(ours, shape) != block_of(theirs, shape) or not alike(written, read):
        return None
    pairs = list(zip(written.named().values(), read.named().values()))
    if written.factor:
        to, source = (restrided(factor, (), ()) for factor in pairs.pop())
        if dst.is_whole:
            pairs.append((to, source))
        elif to.storage is not source.storage or to.start != source.start:  # the other values need it as it is
            return None
    return pairs


def alike(a: Parts[View], b: Parts[View]) -> bool:
    """Whether they have the same parts, in the same dtypes."""
    return a.map(lambda part: part.layout.dtype) == b.map(lambda part: part.layout.dtype)


class ScaledTransfer(Operation):
    """Its arguments are those of a `Transfer`. With `snapshots`, the caller may change the source at once."""

    def __init__(
        self,
        dst: View,
        src: View,
        overflow: Overflow,
        timeline: Timeline | None = None,
        result: Callable[[], object] | None = None,
        fresh: bool = False,
        snapshots: bool = False,
    ) -> None:
        dtypes.check_overflow(overflow)
        dtypes.check_cast(src.layout.dtype, dst.layout.dtype)
        dst.check_writable()
        super().__init__(timeline)
        self._dst, self._src, self._overflow, self._result, self._snapshots = dst, src, overflow, result, snapshots
        self._pairs, self._drafts = part_pairs(dst, src), Drafts()
        self.held: list[Block | Hold] = []
        self.name = dst.storage.name if dst.storage.device else src.storage.name
        self.writes_callers_memory = not dst.storage.device and not fresh
        self.needs_host_at_end = not (dst.storage.device and src.storage.device)
        self.backlog = dst.layout.nbytes * fresh if src.storage.device else without_repeats(src.layout).nbytes
        self._has_work = 0 not in dst.layout.shape
        accesses = self._accesses() if self._has_work else []
        self._read = [view for view, mode in accesses if mode != "w"]
        self._written = [view for view, mode in accesses if mode != "r"]
        for view, mode in accesses:
            self.access(view, mode)

    def _accesses(self) -> list[tuple[View, Mode]]:
        dst, src = self._dst, self._src
        if self._pairs:
            return [access for to, source in self._pairs for access in zip((source, to), _READ_AND_WRITE)]
        reads: list[tuple[View, Mode]] = [(view, "r") for view in _sources(src)]
        if not isinstance(dst, ScaledView):
            return [*reads, (dst, "w")]
        check_rule(dst.scaling, dst.parts.values.layout.dtype, bool(dst.parts.zero_points))
        return reads + [(part, _mode(dst, name)) for name, part in dst.touched.named().items()]

    def prepare(self) -> None:
        for view in self._written:
            if view.storage.unwritten:
                reserve(self, view.storage)
        if self._snapshots and self._has_work:
            src = self._src.part(without_repeats(self._src.layout), 0)
            layout = src.layout.plain
            memory = snapshot_memory(self._dst.storage.device, layout.nbytes)
            if isinstance(memory.owner, Block):
                self.held.append(memory.owner)
            copy = View.of(memory, layout)
            Route(copy, src).run(Pipeline("snapshots", self.name), saturate=False)
            self._src = copy.part(*broadcast(layout, self._src.layout.shape))
            self._read = [view for view in self._read if view.storage.device] + [self._src]

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        if any(view.storage.unwritten for view in self._read):
            return False
        for memory in (view.memory for view in self._read + self._written):
            if not isinstance(memory, DeviceMemory) or memory.device.backend is not self.timeline.backend:
                return False
            if not (converts(memory) if self._pairs else has_kernels(memory)):
                return False
        if self._pairs or not self._has_work:
            return all(Route(*pair).only_enqueues(self.timeline.backend) for pair in self._pairs or ())
        dst = self._dst
        if self._overflow == "raise" or self._overlaps(self._written):
            return False
        if not isinstance(dst, ScaledView) or not (rule := dst.scaling.rule):
            return True
        return rule != "nvfp4" and finds_scales_at_once(dst.touched, dst.window.block, dst.match(self._src))

    def _overlaps(self, written: Sequence[View]) -> bool:
        read = [view.values() for view in _sources(self._src)]
        return any(may_overlap(to.memory, to.layout, each.memory, each.layout) for to in written for each in read)

    def run(self, pipeline: Pipeline) -> None:
        if not self._has_work:
            return
        pipeline.reports_overflow = self._overflow in ("warn", "raise")
        if self._pairs:
            routes = [Route(self._drafts.target(to), source.values(), in_place=True) for to, source in self._pairs]
            self._begin_write(pipeline)
            for route in routes:
                route.run(pipeline, saturate=False)
            return
        dst, src = self._dst, self._src.values()
        targets = {view: self._drafts.target(view) for view in self._written}
        ends = [targets[self._written[0]], src]
        conversion = Conversion(
            pipeline, ends[::-1] if isinstance(src, ScaledView) else ends, self._overflow == "saturate"
        )
        if self._overlaps(list(targets.values())):
            layout = src.layout.plain
            conversion.read(copy := View.of(conversion.allocate(layout.nbytes), layout), src)
            src = copy
        if isinstance(dst, ScaledView):
            parts = dst.touched.map(lambda part: targets.get(part) or part.values())
            self._quantize(pipeline, conversion, dst, parts, src)
            return
        if self._overflow == "raise" and dtypes.can_overflow(FLOAT32, dst.layout.dtype):
            conversion.refuse_overflow(src, dst.layout.dtype)
        self._begin_write(pipeline)
        conversion.prepare(targets[dst])
        conversion.read(targets[dst], src, in_place=True)

    def _quantize(
        self, pipeline: Pipeline, conversion: Conversion, dst: ScaledView, parts: Parts[View], src: View
    ) -> None:
        rule, factor = dst.scaling.rule, None
        if not rule and dst.parts.scales.storage.unwritten:
            raise StateError("with rule=None a write uses the scales that are there; write .scales first")
        finds_factor = rule == "nvfp4" and parts.factor
        if finds_factor or self._overflow == "raise":
            low, high, special = conversion.measure(src, src.layout.shape).ravel()
            if special and self._overflow == "raise":
                conversion.refuse_overflow(src, None)
            factor = self._factor(pipeline, conversion, dst, max(-low, high)) if finds_factor else None
        self._begin_write(pipeline)
        if factor is not None and parts.factor:
            conversion.read(restrided(parts.factor, (), ()), on_host(factor), in_place=True)
        for name, part in zip(("values", "scales", "zero_points"), parts):
            if part and _mode(dst, name) == "w":
                conversion.prepare(part)
        conversion.quantize(parts, dst.window.block, rule, dst.match(src))

    def _factor(self, pipeline: Pipeline, conversion: Conversion, dst: ScaledView, amax: np.float32) -> Array:
        """NVFP4's tensor scale or divisor. A partial write keeps it, since the other values need it."""
        divides, own = dst.parts.tensor_divisor is not None, dst.parts.factor
        with np.errstate(all="ignore"):
            needed = _NVFP4_RANGE / amax if divides else amax / _NVFP4_RANGE
        factor = np.array(needed, np.float32)
        if own and not dst.is_whole:
            conversion.read(on_host(factor), restrided(own.values(), (), ()))
        if not factor or np.isinf(factor):
            factor[...] = 1
        if not dst.is_whole and (needed < factor if divides else needed > factor):
            if self._overflow == "raise":
                raise CastOverflowError(
                    f"a value of magnitude {amax} does not fit under the tensor's factor of {factor}, which a partial "
                    "write keeps"
                )
            pipeline.overflowed = True
        return factor

    def _begin_write(self, pipeline: Pipeline) -> None:
        for view in self._written:
            pipeline.begin_write(view.storage, replaces_all=view.is_whole)

    def conclude(self, pipeline: Pipeline) -> None:
        self._drafts.commit()
        self.outcome.result = self._result and self._result()
        if pipeline.overflowed and self._overflow == "warn":
            self.outcome.warning = PendingWarning(_warning(self._dst))

    def close(self) -> None:
        self._dst = self._src = NO_VIEW
        self._pairs = self._result = None
        self._read, self._written = [], []
        self._drafts.clear()
        while self.held:
            self.held.pop().release()


_READ_AND_WRITE: tuple[Mode, Mode] = "r", "w"


def _sources(src: View) -> list[View]:
    return list(src.touched.named().values()) if isinstance(src, ScaledView) else [src]


def _mode(dst: ScaledView, part: str) -> Mode:
    """What quantizing does to a part."""
    if part in ("tensor_scale", "tensor_divisor"):
        return "r" if dst.scaling.rule != "nvfp4" else "w" if dst.is_whole else "rw"
    return "w" if part == "values" or dst.scaling.rule else "r"


def _warning(dst: View) -> CastOverflowWarning:
    if not isinstance(dst, ScaledView):
        return overflows.warning(FLOAT32, dst.layout.dtype)
    return CastOverflowWarning(
        f"overflow in quantizing to {dst.parts.values.layout.dtype}: a value is not finite, or is beyond what the "
        "tensor scale allows; the copy methods take overflow="
    )
