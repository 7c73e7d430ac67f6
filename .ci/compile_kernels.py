"""Compile the kernel of every pair of dtypes into devaddr's cache on disk, on all cores.

Usage: compile_kernels.py [COUNT], where COUNT stops it after so many.
"""

import itertools
import multiprocessing
import os
import sys
import time

from devaddr import dtypes
from devaddr.backends.cuda.driver import Context, initialize
from devaddr.backends.cuda.kernels import Variant, build
from devaddr.layout.layout import device_element


def variants():
    """Copies first, then casts from the widest types, which the tests use most."""
    reals = [dtype for dtype in dtypes.every() if dtype is not dtypes.STRING and dtype.kind != "complex"]
    elements = [device_element(dtype) for dtype in sorted(reals, key=lambda dtype: -dtype.bits)]
    pairs = [*zip(elements, elements), *itertools.product(elements, elements)]
    return list(dict.fromkeys(itertools.starmap(Variant.of, pairs)))


if __name__ == "__main__":
    initialize()
    start, capability = time.monotonic(), Context(0).capability
    wanted = variants()[: int(sys.argv[1]) if sys.argv[1:] else None]
    processes = min(len(os.sched_getaffinity(0)), len(wanted))
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.starmap(build, [(variant, capability) for variant in wanted], chunksize=1)
    print(f"{len(wanted)} kernels for sm_{capability} in {time.monotonic() - start:.0f} s, by {processes} processes")
