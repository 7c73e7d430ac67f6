"""Compile the kernel of every pair of dtypes, and those of common scaled tensors, into devaddr's cache, on all cores.

Usage: compile_kernels.py [COUNT], where COUNT stops it after so many.
"""

import itertools
import multiprocessing
import os
import sys
import time

from devaddr import dtypes
from devaddr.backends.cuda import kernels, scaled
from devaddr.backends.cuda.driver import Context, initialize
from devaddr.layout.layout import device_element
from devaddr.testing.scaled import SCHEMES


def variants():
    """Copies first, then casts from the widest types, which the tests use most."""
    reals = [dtype for dtype in dtypes.every() if dtype is not dtypes.STRING and dtype.kind != "complex"]
    elements = [device_element(dtype) for dtype in sorted(reals, key=lambda dtype: -dtype.bits)]
    pairs = [*zip(elements, elements), *itertools.product(elements, elements)]
    return list(dict.fromkeys(itertools.starmap(kernels.Variant.of, pairs)))


def scaled_variants():
    """Those of `devaddr conformance --thorough` that find scales, take given ones, and dequantize."""
    for scheme in SCHEMES:
        real, values, scales = (device_element(dtypes.resolve(name)) for name in scheme[:3])
        zero_points = values if scheme.zero_points else None
        for kernel, rule in ("quantize", scheme.rule), ("quantize", None), ("dequantize", None):
            yield scaled.Variant(kernel, real, values, scales, zero_points, rule, scheme.tensor_factor)


def build(variant, capability):
    (scaled if isinstance(variant, scaled.Variant) else kernels).build(variant, capability)


if __name__ == "__main__":
    initialize()
    start, capability = time.monotonic(), Context(0).capability
    wanted = [*variants(), *scaled_variants()][: int(sys.argv[1]) if sys.argv[1:] else None]
    processes = min(len(os.sched_getaffinity(0)), len(wanted))
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.starmap(build, [(variant, capability) for variant in wanted], chunksize=1)
    print(f"{len(wanted)} kernels for sm_{capability} in {time.monotonic() - start:.0f} s, by {processes} processes")
