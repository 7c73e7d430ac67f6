"""Plans as launches of `transform.cl`: one kernel, which takes the types and the boxes as data."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from devaddr.backends.opencl.driver import checked, cl
from devaddr.backends.protocol import Position
from devaddr.layout.box import Box, Dim
from devaddr.layout.layout import Element
from devaddr.layout.plan import Plan

_GROUP = 64  # work items; always the same, since some drivers compile again for each size
_STRETCH = 1024  # the elements of a box that one group takes
_ZERO, _COPY, _CAST = range(3)
_KINDS = {"bool": 0, "int": 1, "float": 2, "complex": 2}


class _Stage(NamedTuple):
    """Boxes that can run at once."""

    table: cl.Buffer
    groups: int


class Kernel:
    """The kernel of one context, compiled on first use."""

    def __init__(self) -> None:
        self._program: cl.Program | None = None
        # A `cl.Kernel` stores its arguments, so each launch takes one of its own. A lock around a shared one would
        # deadlock a finalizer that converts in the middle of a launch.
        self._idle: list[cl.Kernel] = []

    @checked()
    def launch(
        self,
        queue: cl.CommandQueue,
        plan: Plan,
        dst: Position | None,
        src: Position,
        saturate: bool,
        flag: Position | None,
        pages: Position | None = None,
        count: int = 1,
    ) -> None:
        try:
            kernel = self._idle.pop()
        except IndexError:
            kernel = self._new_kernel(queue)
        zeros, copies = plan.compiled(self._stages)
        places = [field for place in (dst, src, flag, pages) for field in place or (None, 0)]
        for stage in filter(None, (zeros if dst else None, copies)):
            # Two items must not update one byte, so low and high nibbles get a launch each.
            for nibble in range(plan.dst.per_byte if dst else 1):
                size = (stage.groups * self._group, count)
                kernel(queue, size, (self._group, 1), *places, stage.table, saturate, nibble)
        self._idle.append(kernel)

    def _new_kernel(self, queue: cl.CommandQueue) -> cl.Kernel:
        if self._program is None:
            self._context = queue.context
            source = Path(__file__).with_name("transform.cl").read_text()
            self._program = cl.Program(self._context, source).build(["-w", f"-DSTRETCH={_STRETCH}"])
        kernel = cl.Kernel(self._program, "transform")
        kernel.set_scalar_arg_dtypes([None, np.int64] * 4 + [None, np.int32, np.int32])
        self._group = min(_GROUP, kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, queue.device))
        return kernel

    def _stages(self, plan: Plan) -> tuple[_Stage | None, _Stage | None]:
        action = _COPY if plan.src.dtype is plan.dst.dtype else _CAST
        return self._stage(plan, _ZERO, plan.zeros), self._stage(plan, action, plan.copies)

    def _stage(self, plan: Plan, action: int, boxes: Sequence[Box]) -> _Stage | None:
        """The `Table` of transform.cl, then its `Box`es, then their `Dim`s."""
        if not boxes:
            return None
        fields = [action, len(boxes), *_type(plan.src), *_type(plan.dst)]
        dims, groups = list[Dim](), 0
        for box in boxes:
            fields += [groups, box.size, box.src, box.dst, len(dims), len(box.dims)]
            dims += box.dims
            groups += -(-box.size // _STRETCH)
        table = np.array([*fields, *(field for dim in dims for field in dim)], np.int64)
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        return _Stage(cl.Buffer(self._context, flags, hostbuf=table), groups)


def _type(element: Element) -> list[int]:
    dtype = element.dtype
    parts = 2 if dtype.kind == "complex" else 1
    size = 0 if element.packed else dtype.itemsize // parts
    return [_KINDS[dtype.kind], parts, size, dtype.bits, dtype.signed, dtype.mantissa, dtype.bias, dtype.specials]
