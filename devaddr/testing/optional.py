"""The promises of the parts that a backend may leave out."""

from __future__ import annotations

import contextlib
import itertools

import numpy as np

from devaddr import dtypes, engine
from devaddr.backends.protocol import HOST, Convert, Position, Queue
from devaddr.dtypes import Array, DType
from devaddr.engine.memory import bytes_at
from devaddr.layout.format import PLAIN, Format
from devaddr.layout.layout import Layout, device_layout
from devaddr.layout.plan import Plan, plan
from devaddr.runtime import registry
from devaddr.runtime.device import state_of
from devaddr.testing.rig import MARGIN, TOO_LARGE_TO_CACHE, Broken, NotOffered, Rig, expect_no_leak, require, same

# Each pair may need a compilation, so these few cover each kind of storage once on each side.
_CASTS = (
    ("float32", "float16"), ("float64", "bfloat16"), ("bfloat16", "float8_e4m3fn"), ("int64", "float32"),
    ("float16", "int4"), ("float4_e2m1fn", "uint64"), ("int32", "uint8"), ("float8_e5m2fnuz", "bool"),
    ("bool", "float8_e8m0fnu"), ("int4", "complex64"), ("complex128", "complex64"), ("uint64", "float64"),
)  # fmt: skip
# Each has padding, ragged blocks or a transposition; the last ones have nibbles that share bytes.
_LAYOUTS = (
    ((), "float32", PLAIN, PLAIN),
    ((2, 19, 5, 7), "float32", PLAIN, Format("NC1HWC0")),
    ((2, 19, 5, 7), "float32", Format("NC1HWC0"), Format("NHWC")),
    ((18, 3, 3, 3), "float32", Format("HWCN"), Format("FRACTAL_Z", groups=3)),
    ((3, 37, 21), "float32", PLAIN, Format("FRACTAL_NZ")),
    ((1, 3, 5, 3), "int4", PLAIN, Format("NHWC")),
    ((1, 3, 5, 3), "int4", Format("NHWC"), Format("NC1HWC0")),
)


def pinned(rig: Rig) -> None:
    """Pinned memory is aligned, serves copies and is given back; `is_pinned` knows no other."""
    backend, nbytes = rig.backend, 8192
    if (granted := backend.allocate_pinned(nbytes)) is None:
        raise NotOffered("no allocate_pinned")
    memory, free = granted
    usable = memory.dtype == np.uint8 and (memory.shape, memory.strides) == ((nbytes,), (1,)) and memory.flags.writeable
    require(usable, f"allocate_pinned({nbytes}) is not a writable, contiguous uint8 array of that size")
    require(engine.pointer(memory) % 64 == 0, "pinned memory is not aligned to 64 bytes")
    memory[:] = data = rig.random_bytes(nbytes)
    buffer = rig.allocate(nbytes)
    backend.upload(rig.queue, Position(buffer, 0), memory[:4000])
    backend.download(rig.queue, memory[4000:8000], Position(buffer, 0))
    rig.finish(rig.queue)
    same(memory[4000:8000], data[:4000], "a round trip through pinned memory")
    if rig.overrides("is_pinned"):
        require(backend.is_pinned(engine.pointer(memory) + 1, nbytes - 1), "is_pinned denies part of a pinned array")
        require(not backend.is_pinned(engine.pointer(data), nbytes), "is_pinned claims an ordinary array")
    free()

    def cycle() -> None:
        with contextlib.suppress(MemoryError):
            if granted := backend.allocate_pinned(TOO_LARGE_TO_CACHE):
                memory, free = granted
                memory[::4096] = 1
                free()

    expect_no_leak(f"pinned arrays of {TOO_LARGE_TO_CACHE}", cycle)
    with contextlib.suppress(MemoryError):
        require(backend.allocate_pinned(1 << 60) is None, "allocate_pinned returned an array for 2**60 bytes")


def peers(rig: Rig) -> None:
    """A device reaches itself; and of each other one that it reaches, it takes events and copies memory."""
    backend = rig.backend
    require(backend.reaches(backend), "the device does not reach itself")
    others = [
        device
        for device in registry.devices()
        if device is not rig.device and backend.reaches(state_of(device).backend)
    ]
    if not others:
        raise NotOffered("it reaches no other device")
    for device in others:
        with Rig(device) as peer:
            source, data = Position(peer.allocate(8192), 3), peer.random_bytes(4097)
            peer.backend.upload(peer.queue, source, data)
            if (event := peer.backend.record(peer.queue)) is not None:
                backend.wait(rig.queue, event)
            rig.expect_write(f"copy from {device}", 5, data, backend.copy, source, data.size)


def pointers(rig: Rig) -> None:
    """Pointers are aligned to 64 bytes, and `adopt` gives a buffer on the memory that one points to."""
    backend = rig.backend
    buffer = rig.buffer_with(data := rig.random_bytes(4096))
    if (pointer := backend.pointer(buffer)) is None:
        require(backend.dlpack_type is None, "the device has a dlpack_type, but no pointers")
        raise NotOffered("no pointer")
    for each in (pointer, *(backend.pointer(rig.allocate(nbytes)) for nbytes in (1, 24, 100, 5000))):
        require(type(each) is int and each and each % 64 == 0, f"the pointer {each!r} is not a multiple of 64")
    if backend.dlpack_type == HOST:
        same(bytes_at(pointer, data.size), data, "the host's memory at the pointer, after an upload")
    if rig.overrides("adopt") or backend.dlpack_type is not None:
        adopted = backend.adopt(pointer + 100, 1000 + MARGIN)
        require(backend.pointer(adopted) == pointer + 100, "an adopted buffer has another pointer")
        same(rig.read(adopted, 1000), data[100:1100], "a download from an adopted pointer")


def foreign_queues(rig: Rig) -> None:
    """`adopt_queue` gives equal queues for equal streams, and refuses what is no stream."""
    if not rig.overrides("adopt_queue"):
        raise NotOffered("no adopt_queue")
    require(rig.backend.adopt_queue(rig.queue) == rig.queue, "adopt_queue of the device's own queue is another queue")
    try:
        rig.backend.adopt_queue(object())
    except ValueError:
        return
    raise Broken("adopt_queue accepted object()")


def layouts(rig: Rig) -> None:
    """`convert` moves every box of a plan, clears its padding, and writes nothing else."""
    kernel = _kernel(rig)

    def convert(queue: Queue, dst: Position, src: Position, steps: Plan) -> None:
        kernel(queue, steps, dst, src, False, None)

    for shape, name, *formats in _LAYOUTS:
        src, dst = (device_layout(shape, dtypes.resolve(name), format) for format in formats)
        data, expected, steps = rig.random_bytes(src.nbytes), rig.random_bytes(dst.nbytes), plan(src, dst)
        engine.run(steps, expected, data)
        source = Position(rig.buffer_with(np.concatenate([rig.random_bytes(20), data])), 20)
        what = f"{name} {shape} from {src.format.name} to {dst.format.name}"
        rig.expect_write(what, 36, expected, convert, source, steps)


def casts(rig: Rig) -> None:
    """`convert` casts to the bits of the host engine, and sets the flag exactly when a value overflows."""
    numbers = [dtype for dtype in dtypes.every() if dtype is not dtypes.STRING]
    pairs = itertools.product(numbers, numbers) if rig.thorough else (map(dtypes.resolve, pair) for pair in _CASTS)
    for source, target in pairs:
        if source.kind != "complex" or target.kind == "complex":
            with Rig(rig.device) as own:
                for data in (_samples(own, source), _ones(source)):
                    count = data.size * (2 if source.bits == 4 else 1) // source.itemsize
                    _cast(own, data, *(device_layout((count,), dtype, PLAIN) for dtype in (source, target)))


def _cast(rig: Rig, data: Array, src: Layout, dst: Layout) -> None:
    kernel, steps, source = _kernel(rig), plan(src, dst), Position(rig.buffer_with(data), 0)
    for saturate, writes in ((False, True), (True, True), (False, False)):
        what = f"{src.dtype} to {dst.dtype}" + ", saturating" * saturate + ", with no dst" * (not writes)
        expected, flag = rig.random_bytes(dst.nbytes), Position(rig.buffer_with(np.zeros(8, np.uint8)), 4)
        target = Position(rig.buffer_with(expected), 0) if writes else None
        overflowed = engine.run(steps, expected, data, saturate)
        kernel(rig.queue, steps, target, source, saturate, flag)
        flagged = bool(rig.read(flag.buffer, 8)[4:].any())
        require(flagged == overflowed, f"{what}: the flag is {'set without' if flagged else 'clear despite'} overflow")
        if target:
            same(_one_nan(rig.read(target.buffer, dst.nbytes), dst.dtype), _one_nan(expected, dst.dtype), what)


def _kernel(rig: Rig) -> Convert:
    if rig.backend.convert is None:
        raise NotOffered("the host converts")
    return rig.backend.convert


def _samples(rig: Rig, dtype: DType) -> Array:
    """Device bytes: every code of a byte, or else codes of all sizes that lie on and beside ties."""
    width = dtype.itemsize // (2 if dtype.kind == "complex" else 1)
    if width == 1:
        return np.arange(256 if dtype.bits in (4, 8) else 1 << dtype.bits, dtype=np.uint8)
    count, bits = 2048, 8 * width
    codes = rig.random.integers(0, 1 << bits, count, np.uint64)
    short, dropped = rig.random.integers(0, bits, (2, count), np.uint64)
    if dtype.is_float:  # most of a wide range is beyond every other type
        codes[::2] = _codes(rig.random.normal(size=count // 2) * 2.0 ** rig.random.integers(-30, 14, count // 2), dtype)
    else:
        codes[::2] >>= short[::2]
    codes = (codes >> dropped << dropped) + rig.random.integers(-1, 2, count).astype(np.uint64)
    if dtype.is_float:
        codes[:6] = _codes(np.array([0, -0.0, np.inf, -np.inf, np.nan, dtype.bounds[1]]), dtype)
    return np.frombuffer(codes.astype(f"u{width}").tobytes(), np.uint8)


def _codes(values: Array, dtype: DType) -> Array:
    part = _part(dtype)
    return values.astype(part.numpy).view(f"u{part.itemsize}")


def _ones(dtype: DType) -> Array:
    """Device bytes of values that nearly every type can hold."""
    ones = np.ones(2, _part(dtype).numpy).view(np.uint8)
    return np.array([ones[0] * 0x11], np.uint8) if dtype.bits == 4 else ones


def _part(dtype: DType) -> DType:
    if dtype.kind != "complex":
        return dtype
    return dtypes.resolve("bfloat16" if dtype.mantissa == 7 else f"float{dtype.bits}")


def _one_nan(data: Array, dtype: DType) -> Array:
    """Replace all NaNs by one, since a backend may choose their sign and payload."""
    if not dtype.is_float or dtype.specials == dtypes.Specials.NONE:
        return data
    values = data.copy().view(_part(dtype).numpy)
    with np.errstate(invalid="ignore"):
        values[np.isnan(values)] = np.nan
    return values.view(np.uint8)
