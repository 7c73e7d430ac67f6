"""Backends that were written for protocol 1: the porting guide's, and one with a kernel that knows only boxes."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import oracle

toy = runpy.run_path(str(Path(__file__).resolve().parents[1] / "docs/examples/toy-backend/devaddr_toy.py"))
Toy = toy["ToyBackend"]


class ByBoxes(Toy):
    def convert(self, queue, plan, dst, src, saturate, flag):
        def kernel():
            for box in plan.zeros if dst else ():
                self.store(dst, plan.dst, at := offsets(box, "dst"), np.zeros(len(at), plan.dst.dtype.name))
            for box in plan.copies:
                values = self.load(src, plan.src, offsets(box, "src"))
                if plan.src.dtype.name != plan.dst.dtype.name:
                    values, overflowed = oracle.cast(values, np.dtype(plan.dst.dtype.name), saturate)
                    self.driver.window(*flag, 1).fill(1) if flag and overflowed.any() else None
                if dst:
                    self.store(dst, plan.dst, offsets(box, "dst"), values)

        queue.launch(kernel)

    def load(self, position, element, at):
        memory = self.driver.window(*position, 1 << 62)
        if element.packed:
            return (memory[at // 2] >> at % 2 * 4 & 15).astype(np.uint8).view(element.dtype.name)
        return memory[at[:, None] + np.arange(element.step)].view(element.dtype.name).ravel()

    def store(self, position, element, at, values):
        memory, codes = self.driver.window(*position, 1 << 62), values.view(np.uint8)
        if not element.packed:
            memory[at[:, None] + np.arange(element.step)] = codes.reshape(len(at), -1)
        for odd, kept in itertools.islice(enumerate((0xF0, 0x0F)), 2 * element.packed):
            chosen = at[at % 2 == odd] // 2
            memory[chosen] = memory[chosen] & kept | (codes[at % 2 == odd] & 15) << 4 * odd


def offsets(box, side):
    at = np.array([getattr(box, side)])
    for size, *strides in box.dims:
        at = np.add.outer(at, np.arange(size) * strides[side == "dst"]).ravel()
    assert at.min() >= 0
    return at
