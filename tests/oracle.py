"""What the right bytes are, by NumPy and integer arithmetic alone. Nothing here imports devaddr."""

import math
import re
import subprocess
import sys
import textwrap
from typing import NamedTuple

import ml_dtypes
import numpy as np


def _available(names):
    return [
        np.dtype(getattr(np, n, None) or getattr(ml_dtypes, n))
        for n in names
        if hasattr(np, n) or hasattr(ml_dtypes, n)
    ]


_EIGHT = ["e3m4", "e4m3", "e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e5m3fnu", "e8m0fnu"]
BOOL = np.dtype(bool)
INTS = _available(f"{sign}int{bits}" for bits in (1, 2, 4, 8, 16, 32, 64) for sign in ("", "u"))
FLOATS = _available(
    [
        *("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"),
        *(f"float8_{name}" for name in _EIGHT),
        *("float16", "bfloat16", "float32", "float64"),
    ]
)
_PARTS = {"complex32": "float16", "bcomplex32": "bfloat16", "complex64": "float32", "complex128": "float64"}
COMPLEX = _available(_PARTS)
DTYPES = [BOOL, *INTS, *FLOATS, *COMPLEX]


def part(dtype):
    """The type of a complex type's halves; any other type itself."""
    return np.dtype(_PARTS.get(dtype.name, dtype))


def bits(dtype):
    if dtype in COMPLEX:
        return 8 * dtype.itemsize
    return 1 if dtype == BOOL else (ml_dtypes.iinfo if dtype in INTS else ml_dtypes.finfo)(dtype).bits


def castable(src, dst):
    return src not in COMPLEX or dst in COMPLEX


# Casts


def widen(array):
    """Floats as float64, which holds every one of them."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64)


def _exact(array):
    """Each finite value as (-1)**negative * magnitude * 2**exponent."""
    if array.dtype in FLOATS:
        wide = widen(array)
        fraction, exponent = np.frexp(np.where(np.isfinite(wide), np.abs(wide), 0))
        return np.signbit(wide), np.ldexp(fraction, 53).astype(np.uint64), exponent.astype(np.int64) - 53
    whole = (array.view(np.uint8) != 0 if array.dtype == BOOL else array).astype(np.int64)
    negative = (whole < 0) & (array.dtype != np.uint64)
    return negative, np.where(negative, -whole, whole).view(np.uint64), np.zeros(array.shape, np.int64)


def _length(magnitude):
    length = np.frexp(magnitude.astype(np.float64))[1].astype(np.int64)
    return length - (magnitude >> np.maximum(length - 1, 0).astype(np.uint64) == 0)  # if float64 rounded up


def _holds(dtype, value):
    with np.errstate(all="ignore"):
        return np.array_equal(widen(np.array([value]).astype(dtype)), [value], equal_nan=True)


def _to_float(array, dtype, saturate):
    info, one = ml_dtypes.finfo(dtype), np.uint64(1)
    negative, magnitude, exponent = _exact(array)
    wide = widen(array)
    nan, inf = np.isnan(wide), np.isinf(wide)
    has_nan, has_inf, has_zero, signed = (_holds(dtype, value) for value in (np.nan, np.inf, 0.0, -1.0))

    unit = np.maximum(_length(magnitude) - 1 + exponent, math.log2(float(info.smallest_normal))).astype(np.int64)
    unit = np.maximum(unit - info.nmant, exponent)
    dropped = (unit - exponent).astype(np.uint64)
    kept = magnitude >> dropped
    half = (dropped > 0) & ((magnitude >> (dropped - one)) & one == 1)
    beyond_half = magnitude & ((one << (dropped - one)) - one) != 0
    kept += half & (beyond_half | (kept & one == 1))  # with no mantissa, `kept` is 1 and ties go up
    with np.errstate(over="ignore"):
        result = np.ldexp(kept.astype(np.float64), unit.astype(np.int32))

    highest, lowest = float(info.max), 0.0 if has_zero else float(info.smallest_normal)
    above = (result > highest) | (inf & (not has_inf))
    below = ~nan & (not signed) & np.where(wide == 0, not has_zero, negative)
    spill = highest if saturate else np.inf if has_inf else np.nan if has_nan else highest
    result = np.where(above, spill, np.where(inf, np.inf, np.maximum(result, lowest)))
    if signed:
        result = np.where(negative, -result, result)
    result[below] = lowest if saturate else np.nan
    result[nan] = np.nan if has_nan else 0
    with np.errstate(invalid="ignore"):
        return result.astype(dtype), above | below | (nan & (not has_nan))


def _to_int(array, dtype, saturate):
    info, wide = ml_dtypes.iinfo(dtype), widen(array)
    negative, magnitude, exponent = _exact(array)
    huge = np.isinf(wide) | (_length(magnitude) + exponent > 64)
    magnitude = magnitude << np.maximum(exponent, 0).astype(np.uint64) >> np.maximum(-exponent, 0).astype(np.uint64)
    limit = np.where(negative, np.uint64(-int(info.min)), np.uint64(info.max))
    outside = huge | (magnitude > limit)
    if saturate or array.dtype in FLOATS:
        magnitude = np.where(outside, limit, magnitude)
    code = np.where(negative, -magnitude, magnitude) & np.uint64(2**info.bits - 1)
    return code.astype(f"u{dtype.itemsize}").view(dtype), outside | np.isnan(wide)


def cast(array, dtype, saturate=False):
    """The values of `array` rounded once to `dtype`, and which of them overflowed."""
    shape, flat, dtype = array.shape, array.ravel(), np.dtype(dtype)
    if flat.dtype == dtype:
        return array, np.zeros(shape, bool)
    if dtype in COMPLEX:
        halves, flags = np.zeros((flat.size, 2), part(dtype)), np.zeros((flat.size, 2), bool)
        given = flat.view(part(flat.dtype)).reshape(flat.size, 1 + (flat.dtype in COMPLEX))
        halves[:, : given.shape[1]], flags[:, : given.shape[1]] = cast(given, part(dtype), saturate)
        result, overflowed = halves.view(dtype), flags.any(axis=1)
    elif dtype == BOOL:
        result, overflowed = widen(flat) != 0, np.zeros(shape, bool)
    else:
        result, overflowed = (_to_int if dtype in INTS else _to_float)(flat, dtype, saturate)
    return result.reshape(shape), overflowed.reshape(shape)


def every(dtype):
    """All the bit patterns of a type of 16 bits or fewer."""
    return np.arange(2 ** bits(dtype)).astype(f"u{dtype.itemsize}").view(dtype)


def _landmarks(dtype):
    """The values at which a cast to `dtype` changes its result or its manner, as exact Python numbers."""
    if dtype not in FLOATS:
        return np.array([0, 0.5, 1, 1.5, 2, 2.5, *(2.0**power + step for power in range(66) for step in (-1, 0, 1))])
    if bits(dtype) <= 16:
        values = widen(every(dtype))
    else:  # the first and last few of each power of two
        values = widen(((np.arange(256, dtype="u4")[:, None] << 23) + np.arange(-3, 4).astype("u4")).view("f4"))
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.array([values[0] / 2, *values, 2 * values[-1] - values[-2], 2 * values[-1]])
    return np.concatenate([values, (values[1:] + values[:-1]) / 2])


def probes(src, dst):
    """Every value of a narrow `src`; of a wide one, those on and beside each rounding boundary of `dst`."""
    if src in COMPLEX:
        halves = probes(part(src), part(dst))
        return np.stack([halves, np.roll(halves, len(halves) // 3)], axis=1).view(src).ravel()
    if bits(src) <= 16:
        return every(src)
    marks, code = _landmarks(part(dst)), np.dtype(f"u{src.itemsize}")
    if src in FLOATS:
        info = np.finfo(src)
        with np.errstate(over="ignore"):
            codes = np.concatenate([marks, [0, np.inf, np.nan, info.max, info.tiny]]).astype(src).view(code)
        codes = np.concatenate([codes, codes | code.type(1 << (bits(src) - 1))])
    else:
        # Ties of 24 and 53 bits among integers that float64 cannot name.
        ties = [(2**width + odd) << shift for width in (24, 53) for odd in (-1, 1, 3) for shift in range(64 - width)]
        marks = np.unique(marks[marks < 2.0**64].astype(np.uint64))
        codes = np.concatenate([marks, np.array([0, 2**31, 2**63, *ties], np.uint64)]).astype(code)
        codes = np.concatenate([codes, -codes])
    codes = np.concatenate([codes - 1, codes, codes + 1]).view(src)
    return np.concatenate([codes, noise((999,), src)])


# Formats

PATTERNS = {
    **dict.fromkeys(["DefaultFormat", "ND", "NCHW", "NCDHW"], "... -> ..."),
    "NHWC": "n c h w -> n h w c",
    "HWCN": "n c h w -> h w c n",
    "NDHWC": "n c d h w -> n d h w c",
    "DHWCN": "n c d h w -> d h w c n",
    "NC1HWC0": "n (c1 c0) h w -> n c1 h w c0",
    "NC1HWC0_C04": "n (c1 v:4) h w -> n c1 h w v",
    "NDC1HWC0": "n (c1 c0) d h w -> n d c1 h w c0",
    "FRACTAL_Z": "(n1 n0:16) (c1 c0) h w -> (c1 h w) n1 n0 c0",
    "FRACTAL_Z_3D": "(n1 n0:16) (c1 c0) d h w -> (d c1 h w) n1 n0 c0",
    "FRACTAL_NZ": "... (r1 r0:16) (c1 c0) -> ... c1 r1 r0 c0",
    "FRACTAL_Z_C04": "n (c1 v:4) h w -> n (c1 h w v)",  # then FRACTAL_NZ
    "C1HWNCoC0": "n (c1 c0) h w -> c1 h w n c0",  # then the last axis becomes a diagonal
    "NCHW_VECT_C": "... (c1 c0) h w -> ... c1 h w c0",
    **{f"CHW{v}": f"... (c1 v:{v}) h w -> ... c1 h w v" for v in (2, 4, 16, 32)},
    "CDHW32": "... (c1 v:32) d h w -> ... c1 d h w v",
    **{f"HWC{v}": f"... (c1 v:{v}) h w -> ... h w (c1 v)" for v in (8, 16)},
    "DHWC8": "... (c1 v:8) d h w -> ... d h w (c1 v)",
    "COL32": "... r (c1 v:32) -> ... c1 r v",
    "COL4_4R2_8C": "... (r1 a:4 b:2) (c1 u:8 v:4) -> ... c1 r1 (b u a v)",
    "COL32_2R_4R4": "... (r1 a:4 b:4 e:2) (c1 v:32) -> ... c1 r1 (b a e v)",
    "SCALES_128X4": "... (r1 a:4 b:32) (c1 v:4) -> ... r1 c1 b a v",
    **{f"nChw{v}c": f"n (c1 v:{v}) h w -> n c1 h w v" for v in (8, 16)},
    **{f"OIhw{v}i{v}o": f"(o1 a:{v}) (i1 b:{v}) h w -> o1 i1 h w b a" for v in (8, 16)},
    "OIhw4i16o4i": "(o1 a:16) (i1 b:4 e:4) h w -> o1 i1 h w b a e",
    "OIhw8i16o2i": "(o1 a:16) (i1 b:8 e:2) h w -> o1 i1 h w b a e",
    "Goihw16g": "(g1 v:16) o i h w -> g1 o i h w v",
}
AXES = {
    **dict.fromkeys(["NHWC", "HWCN", "NC1HWC0", "NC1HWC0_C04", "FRACTAL_Z", "FRACTAL_Z_C04", "C1HWNCoC0"], "NCHW"),
    **dict.fromkeys(["NDHWC", "DHWCN", "NDC1HWC0", "FRACTAL_Z_3D"], "NCDHW"),
}


class Spec(NamedTuple):
    """Stands for a `devaddr.Format`, which has the same fields. The name may be a pattern."""

    name: str
    groups: int = 1
    c0: int | None = None
    axes: str | None = None


def default_c0(dtype):
    return 64 if bits(dtype) == 4 else 32 if dtype.itemsize == 1 and dtype != BOOL else 16


def _sides(pattern, rank):
    sides = [[group.strip("()").split() for group in re.findall(r"\(.*?\)|\S+", s)] for s in pattern.split("->")]
    batch = [[f"batch{i}"] for i in range(rank - len(sides[0]) + 1)]
    return [[axis for group in side for axis in (batch if group == ["..."] else [group])] for side in sides]


def ranks(name):
    """The ranks, up to 5, that a format takes without inserting axes."""
    left = PATTERNS[name].split("->")[0]
    count = len(re.findall(r"\(.*?\)|\S+", left))
    return range(count - 1, 6) if "..." in left else range(count, count + 1)


def _rearrange(array, pattern, c0):
    left, right = _sides(pattern, array.ndim)
    sizes, padded = {}, []
    for extent, (outer, *inner) in zip(array.shape, left, strict=True):
        blocks = {name: int(size or c0) for name, _, size in (factor.partition(":") for factor in inner)}
        block = math.prod(blocks.values())
        sizes |= {outer: -(-extent // block), **blocks}
        padded.append(sizes[outer] * block)
    whole = np.zeros(padded, array.dtype)
    whole[tuple(map(slice, array.shape))] = array
    moved = whole.reshape(list(sizes.values())).transpose([list(sizes).index(n) for group in right for n in group])
    return moved.reshape([math.prod(sizes[name] for name in group) for group in right]).copy()


def _grouped(array, groups, c0):
    host = array if array.ndim == 5 else array[:, :, None]
    (N, C, D, H, W), (n, c, d, h, w) = host.shape, np.indices(host.shape, sparse=True)
    M = N // groups
    E = min(math.lcm(c0 // math.gcd(C, c0), 16 // math.gcd(M, 16)), groups)
    P, K, g = -(-groups // E), -(-E * C // c0), n // M
    o, i = g % E * M + n % M, g % E * C + c
    image = np.zeros((P * D * K * H * W, -(-E * M // 16), 16, c0), array.dtype)
    image[(((g // E * D + d) * K + i // c0) * H + h) * W + w, o // 16, o % 16, i % c0] = host
    return image


def pack(array, format, blocked_for=None):
    """`array` in the device shape of `format`, with the C0 of `blocked_for` or else of its own dtype."""
    format = Spec(format) if isinstance(format, str) else format
    name, raw = format.name, _raw(array)
    c0 = format.c0 or (4 if name == "NCHW_VECT_C" else default_c0(np.dtype(blocked_for or array.dtype)))
    if raw.ndim < len(letters := AXES.get(name, "")):
        sizes = dict(zip(format.axes or letters[1:], raw.shape))
        raw = raw.reshape([sizes.get(letter, 1) for letter in letters])
    if name == "FRACTAL_NZ":
        raw = np.atleast_2d(raw)
    image = _grouped(raw, format.groups, c0) if format.groups > 1 else _rearrange(raw, PATTERNS.get(name, name), c0)
    if name == "FRACTAL_Z_C04":
        image = _rearrange(image, PATTERNS["FRACTAL_NZ"], c0)
    if name == "C1HWNCoC0":
        diagonal, image = image, np.zeros((*image.shape, c0), raw.dtype)
        image[..., range(c0), range(c0)] = diagonal
    return image.view(array.dtype)


def to_bytes(image):
    """An array as it lies on a device."""
    if bits(image.dtype) != 4:
        return image.tobytes()
    nibbles = np.append(image.ravel().view(np.uint8) & 15, np.zeros(image.size % 2, np.uint8))
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()


def from_bytes(data, dtype, count):
    codes = np.frombuffer(data, np.uint8)
    if bits(dtype) == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=1).ravel()[:count]
    return codes.view(dtype)


def image(array, format):
    return to_bytes(pack(array, format))


# Inputs and comparisons


def _raw(array):
    """The same memory in a type that NumPy moves as bits."""
    return array.view(f"u{array.itemsize}" if array.itemsize < 16 else "V16")


def noise(shape, dtype, seed=0):
    """Random bit patterns, NaNs and all."""
    dtype = np.dtype(dtype)
    codes = np.random.default_rng(seed).integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    return (codes & 2 ** min(bits(dtype), 8) - 1).view(dtype).reshape(shape)


def before_and_after(shape, src, dst, seed=0):
    """Random values, and their cast, in which no bit is free: no cast gives a NaN."""
    src, dst = np.dtype(src), np.dtype(dst)
    if src == dst:
        return (values := noise(shape, src, seed)), values
    ordinary = cast(np.random.default_rng(seed).normal(0, 40, 200), src, saturate=True)[0]
    before = np.concatenate([ordinary, noise((50,), src, seed)])
    after = cast(before, dst)[0]
    numbers = np.flatnonzero(~np.isnan(widen(after.view(part(dst)))).reshape(len(after), -1).any(axis=1))
    picks = np.random.default_rng(seed).integers(0, len(numbers), math.prod(shape), np.uint8)
    return tuple(_raw(side)[numbers].take(picks).view(side.dtype).reshape(shape) for side in (before, after))


def scattered(array, seed):
    """The values of `array` at odd strides, perhaps unaligned or byte-swapped; and the bytes around them."""
    rng = np.random.default_rng(seed)
    swapped = array.dtype.isbuiltin == 1 and rng.random() < 0.3
    order = rng.permutation(array.ndim) if rng.random() < 0.6 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, 1, -1, -1, 2, -3], array.ndim)
    room = [array.shape[axis] * abs(steps[axis]) + rng.integers(2) for axis in order]
    offset = rng.choice([64, 64, 64 + array.itemsize, 65])
    memory = np.full(math.prod(room) * array.itemsize + 192, 0xA5, np.uint8)
    whole = np.ndarray(room, array.dtype.newbyteorder() if swapped else array.dtype, memory, offset)
    view = whole.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, array.shape), ...)]
    _raw(view)[...] = _raw(array.byteswap() if swapped else array)
    return view, memory


def assert_same(actual, expected, *, any_nan=False, note=""):
    """Equal bit for bit, as arrays or as bytes; with `any_nan`, one NaN is as good as another."""
    __tracebackhide__ = True
    if isinstance(expected, bytes):
        actual, expected = np.frombuffer(actual, np.uint8), np.frombuffer(expected, np.uint8)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype} {actual.shape} {note}"
    got, wanted = (array.ravel().view(part(array.dtype)) for array in (actual, expected))
    wrong = np.flatnonzero(_raw(got) != _raw(wanted))
    if any_nan:
        wrong = wrong[~(np.isnan(widen(got[wrong])) & np.isnan(widen(wanted[wrong])))]
    first = wrong[:6]
    assert not wrong.size, f"{wrong.size} of {got.size} differ; at {first}: {got[first]}, not {wanted[first]} {note}"


def run_python(code, *args, env=None):
    """What `code` prints in a process of its own, which must end well and in silence."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
