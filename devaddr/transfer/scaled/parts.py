"""A scaled tensor as plain parts: making them, moving them between tiers, and their *image*, side by side in bytes."""

from __future__ import annotations

from devaddr._core import Fence
from devaddr.layout.format import InferredFormat
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.record import ScaledLayout
from devaddr.layout.scaling import FLOAT32, Parts, as_scaling, in_format, part_layouts
from devaddr.runtime.operation import Operation
from devaddr.runtime.pipeline import Pipeline
from devaddr.runtime.residency import ManagedDevice
from devaddr.runtime.signals import uninterrupted
from devaddr.runtime.state import Memory
from devaddr.runtime.storage import Tier, View, why_immovable
from devaddr.runtime.stream import submit
from devaddr.runtime.task import Task, fence_of
from devaddr.transfer.scaled.view import ScaledView, stored


def new_view(device: ManagedDevice, layout: ScaledLayout, name: str | None, location: Tier = "device") -> ScaledView:
    """Each part has a storage of its own, which is named after the tensor."""
    parts = {}
    for part, own in layout.parts.named().items():
        parts[part] = View.of_new_storage(device, own, name_of(part, name))
        if location != "device":
            device.start_in(location, parts[part].storage)
    return ScaledView.join(layout.scaling, Parts(**parts))


def name_of(part: str, tensor: str | None) -> str | None:
    return tensor if tensor is None or part == "values" else f"{tensor}.{part}"


def new_layout(values: Layout, scaling: object) -> ScaledLayout:
    """Of a new tensor whose stored values have the layout `values`."""
    return ScaledLayout(own := as_scaling(scaling), part_layouts(values, own))


def layout_of_parts(view: View) -> ScaledLayout | None:
    """Of a new tensor that takes the parts of `view` as they are. None if it is plain, or a slice that cuts blocks."""
    if not isinstance(view, ScaledView) or not view.standalone:
        return None
    scaling, parts = view.standalone
    layouts = parts.map(lambda part: part.layout if part.layout.in_c_order else part.layout.plain)
    return ScaledLayout(scaling, layouts.map(lambda part: device_layout(part.shape, part.dtype, part.format)))


def layout_for(view: View, values: Layout, scaling: object = None, keeps_scaling: bool = True) -> Layout | ScaledLayout:
    """Of a copy of any view, whose stored values have the layout `values` unless they have to be real values.

    The packing of a checkpoint, which the user did not choose, is kept only with the parts.
    """
    chosen = values.plain if isinstance(view, ScaledView) and isinstance(values.format, InferredFormat) else values
    if scaling is None and not (keeps_scaling and isinstance(view, ScaledView)):
        return chosen
    own = layout_of_parts(view)
    if scaling is None and not own:
        return device_layout(values.shape, FLOAT32, values.format)
    wanted = own.scaling if own and scaling is None else as_scaling(scaling)
    if not own or values.dtype is not own.parts.values.dtype or in_format(own.scaling, wanted.format) != wanted:
        return new_layout(chosen, wanted)
    scales = device_layout(own.parts.scales.shape, own.parts.scales.dtype, wanted.format)
    return ScaledLayout(wanted, own.parts._replace(values=values, scales=scales))


def lies_as(view: View, layout: Layout | ScaledLayout) -> bool:
    """Whether it is a scaled tensor with just this layout."""
    if not (isinstance(view, ScaledView) and view.standalone and isinstance(layout, ScaledLayout)):
        return False
    (scaling, parts), wanted = view.standalone, layout.parts
    have = [(part.layout.in_c_order, part.layout.dtype, part.layout.format) for part in parts[:2] if part]
    return scaling == layout.scaling and have == [(True, part.dtype, part.format) for part in wanted[:2] if part]


def in_image(memory: Memory, layout: ScaledLayout) -> ScaledView:
    """The tensor whose image lies in memory that the caller keeps valid."""
    parts = {name: View.of(memory.at(layout.offsets[name]), own) for name, own in layout.parts.named().items()}
    return ScaledView.join(layout.scaling, Parts(**parts))


class _AllMoved(Operation):
    def __init__(self, fences: list[Fence]) -> None:
        super().__init__(fences[0].timeline)
        self._fences = fences

    def conclude(self, pipeline: Pipeline) -> None:
        if failures := [fence.failure.report() for fence in self._fences if fence.failure]:
            raise failures.pop(0)


@uninterrupted
def move(view: ScaledView, to: Tier) -> Task[None]:
    """Offload or prefetch every part. The task ends when all have moved."""
    parts = sorted(stored(view), key=lambda part: not why_immovable(part.storage))  # so that a refusal comes first
    moves: list[Task[None]] = [part.storage.device.move(part, to) for part in parts]
    fences = [fence for fence in map(fence_of, moves) if fence]
    return submit(_AllMoved(fences), *fences, throttled=False) if fences else moves[0]
