"""`ScaledTransfer`: copies with a scaled tensor at one end or at both. One operation holds all their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from devaddr import dtypes
from devaddr._core import Block
from devaddr.dtypes import Array, Overflow
from devaddr.errors import CastOverflowError, CastOverflowWarning, StateError
from devaddr.layout.scaling import block_of, check_rule
from devaddr.layout.views import broadcast, without_repeats
from devaddr.runtime.operation import Mode, Operation, reserve
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.state import DeviceMemory
from devaddr.runtime.storage import View
from devaddr.runtime.task import PendingWarning
from devaddr.runtime.timeline import Timeline
from devaddr.transfer.hold import Hold
from devaddr.transfer.pairs import Pair, refuse_overlaps, rewritten
from devaddr.transfer.route import Route
from devaddr.transfer.scaled.conversion import Conversion, finds_scales_at_once, has_kernels, on_host
from devaddr.transfer.scaled.view import ScaledView, restrided
from devaddr.transfer.snapshot import snapshot_memory
from devaddr.transfer.transfer import Drafts

_NVFP4_RANGE = np.float32(6 * 448)  # the largest value times the largest scale


def part_pairs(dst: View, src: View, is_whole: bool) -> list[Pair] | None:
    """The parts to copy as they are, if the two ends are scaled alike.

    Unless the write `is_whole`, the tensor's other values need its tensor scale as it is.
    """
    if not (isinstance(dst, ScaledView) and isinstance(src, ScaledView) and dst.standalone and src.standalone):
        return None
    (ours, written), (theirs, read) = dst.standalone, src.standalone
    if (
        dst.cut_block()
        or ours.rule != theirs.rule
        or block_of(ours, dst.layout.shape) != block_of(theirs, src.layout.shape)
    ):
        return None
    if written.map(lambda part: part.layout.dtype) != read.map(lambda part: part.layout.dtype):
        return None
    pairs = list(zip(written.named().values(), read.named().values()))
    if written.factor:
        to, source = (restrided(factor, (), ()) for factor in pairs.pop())
        if is_whole:
            pairs.append((to, source))
        elif to.storage is not source.storage or to.start != source.start:
            return None
    return pairs


class ScaledTransfer(Operation):
    """All sources are read before any destination is written. The other arguments are those of a `Transfer`.

    With `snapshots`, the caller may change a source array at once.
    """

    def __init__(
        self,
        pairs: Sequence[Pair],
        overflow: Overflow,
        timeline: Timeline | None = None,
        result: Callable[[], object] | None = None,
        fresh: bool = False,
        snapshots: bool = False,
    ) -> None:
        dtypes.check_overflow(overflow)
        self._pairs = [each for pair in pairs for each in _checked(*pair)]
        super().__init__(timeline)
        self._overflow, self._result, self._snapshots, self._drafts = overflow, result, snapshots, Drafts()
        self.held: list[Block | Hold] = []
        self.name = next((view.storage.name for pair in pairs for view in pair if view.storage.device), None)
        self.writes_callers_memory = not fresh and any(not dst.storage.device for dst, _ in pairs)
        self.needs_host_at_end = not all(view.storage.device for pair in pairs for view in pair)
        arrays = [view for pair in pairs for view in pair if not view.storage.device]
        self.backlog = sum(without_repeats(view.layout).nbytes for view in arrays)
        self._accesses = [access for dst, _ in self._pairs for access in _accesses(dst)]
        refuse_overlaps([view for view, mode in self._accesses if mode == "w"])
        self._accesses += [(view, "r") for _, src in self._pairs for view in _sources(src)]
        for view, mode in self._accesses:
            self.access(view, mode)

    @property
    def _written(self) -> list[View]:
        return [view for view, mode in self._accesses if mode != "r"]

    def prepare(self) -> None:
        for view in self._written:
            if view.storage.unwritten:
                reserve(self, view.storage)
        if self._snapshots:
            self._pairs = [(dst, self._snapshot(src, dst)) for dst, src in self._pairs]

    def _snapshot(self, src: View, dst: View) -> View:
        values = src.part(without_repeats(src.layout), 0)
        layout = values.layout.plain
        memory = snapshot_memory(dst.storage.device, layout.nbytes)
        if isinstance(memory.owner, Block):
            self.held.append(memory.owner)
        copy = View.of(memory, layout)
        Route(copy, values).run(Pipeline("snapshots", self.name), saturate=False)
        return copy.part(*broadcast(layout, src.layout.shape))

    def only_enqueues(self, host_is_quiet: bool) -> bool:
        if any(mode != "w" and view.storage.unwritten for view, mode in self._accesses):
            return False
        for memory in (view.memory for view, _ in self._accesses):
            if not (isinstance(memory, DeviceMemory) and memory.device.backend is self.timeline.backend):
                return False
        if self._overflow == "raise" or any(self._rewritten(self._written)):
            return False
        return all(self._only_enqueues(dst, src) for dst, src in self._pairs)

    def _only_enqueues(self, dst: View, src: View) -> bool:
        if type(dst) is type(src) is View:
            return Route(dst, src).only_enqueues(self.timeline.backend)
        if not has_kernels(_sources(src)[0].memory):
            return False
        if not isinstance(dst, ScaledView) or not (rule := dst.scaling.rule):
            return True
        return rule != "nvfp4" and finds_scales_at_once(dst.touched_parts, dst.window.block, dst.match(src))

    def _rewritten(self, written: Sequence[View]) -> list[bool]:
        """For each source, whether a destination lies within the range of one of its parts."""
        sources = [[view.values() for view in _sources(src)] for _, src in self._pairs]
        found = rewritten(written, [view for each in sources for view in each])
        return [sum(next(found) for _ in each) > 0 for each in sources]

    def run(self, pipeline: Pipeline) -> None:
        pipeline.reports_overflow = self._overflow in ("warn", "raise")
        targets = {view: self._drafts.target(view) for view in self._written}
        sources = [src.values() for _, src in self._pairs]
        ends = [_sources(src)[0] for src in sources] + list(targets.values())
        conversion = Conversion(pipeline, [end.memory for end in ends], self._overflow == "saturate")
        for at, is_rewritten in enumerate(self._rewritten(list(targets.values()))):
            sources[at] = conversion.aside(sources[at]) if is_rewritten else sources[at]
        factors = [self._measure_source(pipeline, conversion, dst, src) for (dst, _), src in zip(self._pairs, sources)]
        parts = {view: targets.get(view) or view.values() for view, _ in self._accesses}
        for view in targets:
            pipeline.begin_write(view.storage, replaces_all=view.is_whole)
        for (dst, _), src, factor in zip(self._pairs, sources, factors):
            if not isinstance(dst, ScaledView):
                if isinstance(src, ScaledView):
                    conversion.prepare(parts[dst])
                conversion.read(parts[dst], src, in_place=True)
                continue
            own = dst.touched_parts.map(parts.__getitem__)
            for part in (part for part, mode in _accesses(dst) if mode == "w"):
                conversion.prepare(parts[part])
            if factor is not None and own.factor:
                conversion.read(restrided(own.factor, (), ()), on_host(factor), in_place=True)
            conversion.quantize(own, dst.window.block, dst.scaling.rule, dst.match(src))

    def _measure_source(self, pipeline: Pipeline, conversion: Conversion, dst: View, src: View) -> Array | None:
        """Read the source before any write: to raise on overflow, and to return NVFP4's tensor scale or divisor."""
        raises = self._overflow == "raise"
        if not isinstance(dst, ScaledView):
            if raises and dtypes.can_overflow(src.layout.dtype, dst.layout.dtype):
                conversion.refuse_overflow(src, dst.layout.dtype)
            return None
        if not dst.scaling.rule and dst.parts.scales.storage.unwritten:
            raise StateError("with rule=None a write uses the scales that are there; write .scales first")
        own = dst.parts.factor if dst.scaling.rule == "nvfp4" else None
        if not (own or raises):
            return None
        low, high, special = conversion.measure(src, src.layout.shape).ravel()
        if special and raises:
            conversion.refuse_specials(src)
        if not own:
            return None
        amax, divides = max(-low, high), own is dst.parts.tensor_divisor
        with np.errstate(all="ignore"):
            needed = _NVFP4_RANGE / amax if divides else amax / _NVFP4_RANGE
        factor = np.array(needed, np.float32)
        if not dst.is_whole:  # the other values need it as it is
            conversion.read(on_host(factor), restrided(own.values(), (), ()))
        if not factor or np.isinf(factor):
            factor[...] = 1
        if not dst.is_whole and (needed < factor if divides else needed > factor):
            if raises:
                raise CastOverflowError(f"a magnitude of {amax} is {_BEYOND_THE_SCALE}")
            pipeline.overflowed = True
        return factor

    def conclude(self, pipeline: Pipeline) -> None:
        self._drafts.commit()
        self.outcome.result = self._result and self._result()
        if pipeline.overflowed and self._overflow == "warn":
            self.outcome.warning = PendingWarning(_warning(self._pairs))

    def close(self) -> None:
        self._pairs, self._accesses, self._result = [], [], None
        self._drafts.clear()
        while self.held:
            self.held.pop().release()


_BEYOND_THE_SCALE = "beyond the range of the tensor scale, which a partial write keeps"


def _checked(dst: View, src: View) -> list[Pair]:
    """The copies that a pair takes: those of its parts, or itself; or none, if it is empty."""
    dtypes.check_cast(src.layout.dtype, dst.layout.dtype)
    dst.check_writable()
    if not dst.layout.nbytes:
        return []
    if not isinstance(dst, ScaledView):
        return [(dst, src)]
    if pairs := part_pairs(dst, src, dst.is_whole):
        return pairs
    check_rule(dst.scaling, dst.parts.values.layout.dtype, bool(dst.parts.zero_points))
    return [(dst, src)]


def _sources(src: View) -> list[View]:
    return list(src.touched_parts.named().values()) if isinstance(src, ScaledView) else [src]


def _accesses(dst: View) -> Iterator[tuple[View, Mode]]:
    """What a write does to each part."""
    if not isinstance(dst, ScaledView):
        yield dst, "w"
        return
    parts, rule = dst.touched_parts, dst.scaling.rule
    yield parts.values, "w"
    for part in filter(None, (parts.scales, parts.zero_points)):
        yield part, "w" if rule else "r"
    if parts.factor:
        yield parts.factor, "r" if rule != "nvfp4" else "w" if dst.is_whole else "rw"


def _warning(pairs: Sequence[Pair]) -> CastOverflowWarning:
    casts = {(src.layout.dtype, dst.layout.dtype) for dst, src in pairs if not isinstance(dst, ScaledView)}
    causes = sorted(f"a cast from {src} to {dst}" for src, dst in casts if dtypes.can_overflow(src, dst))
    for keeps_scale in {
        dst.scaling.rule == "nvfp4" and not dst.is_whole for dst, _ in pairs if isinstance(dst, ScaledView)
    }:
        causes.append("quantizing a value that is not finite" + f" or is {_BEYOND_THE_SCALE}" * keeps_scale)
    return CastOverflowWarning(f"overflow in {', or in '.join(causes)}; the copy methods take overflow=")
