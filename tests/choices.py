"""Random shapes, formats and views."""

import contextlib
import math

import numpy as np
import oracle
from oracle import AXES, PATTERNS

from devaddr import Format, ShapeError

SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 64, 65, 100, 257]


def random_shape(rng, rank, most):
    shape = [rng.choice(SIZES) for _ in range(rank)]
    while math.prod(shape) > most:
        shape[rng.randrange(rank)] = rng.choice(SIZES[:7])
    return tuple(shape)


def random_format(rng, shape, most):
    """One that takes `shape`, with options, and pads it to no more than `most` elements."""
    while True:
        name, options = rng.choice(list(PATTERNS)), {}
        letters = AXES.get(name, "")
        if len(shape) not in oracle.ranks(name) and len(shape) >= (2 if name == "FRACTAL_NZ" else len(letters)):
            continue
        if len(shape) < len(letters) and rng.random() < 0.5:
            options["axes"] = "".join(sorted(rng.sample(letters, len(shape)), key=letters.index))
        if ("c0" in PATTERNS[name] or name == "FRACTAL_Z_C04") and rng.random() < 0.3:
            options["c0"] = rng.choice([1, 3, 4, 8, 24, 32])
        if name in ("FRACTAL_Z", "FRACTAL_Z_3D") and len(shape) == len(letters):
            options["groups"] = rng.choice([g for g in range(1, shape[0] + 1) if shape[0] % g == 0])
        if name == "FRACTAL_Z_C04" and (len(shape) < 4 or shape[1] > 4):
            continue
        if math.prod((format := Format(name, **options)).device_shape(shape, "int4")) <= most:
            return format


def random_index(rng, shape):
    """A basic index. It has `...`, so that NumPy gives a view too."""

    def one(size):
        if size and rng.random() < 0.15:
            return rng.randrange(-size, size)
        step = rng.choice([None, None, None, 1, 2, 3, 16, 17, -1, -1, -2, -5])
        low, high = sorted(rng.randint(0, size + 1) for _ in "ab")
        ends = [None if rng.random() < 0.5 else end for end in (low, high + (rng.random() < 0.9))]
        return slice(*(ends if (step or 1) > 0 else ends[::-1]), step)

    items = [one(size) for size in shape]
    first, last = sorted(rng.randint(0, len(shape)) for _ in "ab")
    items[first : last if rng.random() < 0.4 else first] = [...]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def random_reshape(rng, shape):
    """It splits an axis, merges two, or adds one."""
    at = rng.randrange(len(shape) + 1)
    if at < len(shape) - 1 and rng.random() < 0.5:
        return (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])
    if at == len(shape) or not shape[at]:
        return (*shape, 1)
    factor = rng.choice([n for n in range(1, shape[at] + 1) if shape[at] % n == 0])
    return (*shape[:at], factor, shape[at] // factor, *shape[at + 1 :])


def random_view(rng, address, array):
    """The same chain of slices, permutations and reshapes, of an address and of an array."""
    for _ in range(rng.randint(1, 3)):
        kind = rng.random()
        if kind < 0.6:
            index = random_index(rng, array.shape)
            address, array = address[index], array[index]
        elif kind < 0.8:
            axes = rng.sample(range(array.ndim), array.ndim)
            address, array = address.permute(axes), array.transpose(axes)
        elif np.shares_memory(reshaped := array.reshape(random_reshape(rng, array.shape)), array):
            with contextlib.suppress(ShapeError):  # in a blocked format, fewer axes can be merged
                address, array = address.reshape(reshaped.shape), reshaped
    return address, array
