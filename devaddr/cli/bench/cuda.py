"""Transforms and quantizing on a GPU, and copies to and from it, beside PyTorch, CuPy and the bare driver."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from devaddr import DeviceAddress, Scaling, device, dtypes
from devaddr.cli.bench import peers
from devaddr.cli.bench.awkward import AWKWARD
from devaddr.cli.bench.engine import CONVERSIONS, Conversion, operands
from devaddr.cli.bench.gpu import STREAM, Gpu, Peer
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_of_each, best_times, bytes_of, check, excusing
from devaddr.dtypes import Array
from devaddr.runtime.registry import probe

_NBYTES = 256 << 20
_ROUNDS = 25
_E4M3, _E2M1, _E8M0 = "float8_e4m3fn", "float4_e2m1fn", "float8_e8m0fnu"
_SCHEMES = {
    "fp8_128x128": (_E4M3, Scaling((128, 128))),
    "fp8_tensor": (_E4M3, Scaling((None, None))),
    "int8_row": ("int8", Scaling((None,))),
    "int8_column": ("int8", Scaling((None, 1))),
    "uint4_128": ("uint4", Scaling((128,), "float16", "minmax")),
    "mxfp8": (_E4M3, Scaling((32,), _E8M0, "ceil")),
    "mxfp4": (_E2M1, Scaling((32,), _E8M0, "floor")),
    "nvfp4": (_E2M1, Scaling((16,), _E4M3, "nvfp4")),
}


def why_not(options: Options) -> str | None:
    target = device(options.device)
    if str(target).startswith("cuda"):
        return None
    return probe("cuda")[1] or f"the device is {target}; pass --device cuda"


def transform(case: Conversion, packing: bool, options: Options) -> Result:
    logical, packed, expected = operands(case, packing, options)
    with Gpu(options) as gpu:
        plain = gpu.mirror(logical).view(logical.shape, logical.dtype)
        blocked = gpu.mirror(packed).view(logical.shape, packed.dtype, case.format)
        dst, src = map(gpu.enter_context, (blocked, plain) if packing else (plain, blocked))
        ways, absent = _checked(
            gpu,
            partial(dst.async_device_to_device, src, overflow="ignore", stream=STREAM),
            lambda peer: peers.strategies(peer.library, case.blocking, logical, packed, packing, by_item=False),
            partial(_check_on_device, gpu, dst, expected),
        )
        blocking = partial(dst.sync_device_to_device, src)
        return _on_device(gpu, ways, absent, blocking, logical.nbytes + packed.nbytes, options)


def scaled(dtype: str, scaling: Scaling, quantizing: bool, options: Options) -> Result:
    """A bfloat16 matrix. The result must be that of the host."""
    shape = (16, 128) if options.quick else (8192, 4096)
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtypes.resolve("bfloat16").numpy)
    on_host = DeviceAddress.from_host(matrix, dtype, device="cpu", scaling=scaling)
    with Gpu(options) as gpu:
        plain = gpu.enter_context(gpu.mirror(matrix).view(shape, matrix.dtype))
        stored = gpu.enter_context(on_host.to(gpu.device))
        assert stored.values and on_host.values
        if quantizing:
            dst, src, out, expected = stored, plain, stored.values, np.frombuffer(on_host.values.read_bytes(), np.uint8)
        else:
            dst, src, out, expected = plain, stored, plain, np.asarray(on_host.to(dtype="bfloat16"))
        ours = partial(dst.async_device_to_device, src, overflow="ignore", stream=STREAM)
        _check_on_device(gpu, out, expected, "devaddr", ours)
        blocking = partial(dst.sync_device_to_device, src)
        return _on_device(gpu, {"devaddr": [ours]}, {}, blocking, plain.nbytes + stored.nbytes, options)


def _on_device(
    gpu: Gpu, ways: dict[str, list[Call]], absent: dict[str, str], blocking: Call, nbytes: int, options: Options
) -> Result:
    """Times calls that read and write `nbytes` in all, beside a copy that does."""
    noise = gpu.mirror(np.random.default_rng(0).integers(256, size=nbytes // 2, dtype=np.uint8))
    ways = ways | {"device copy": [partial(gpu.copy, gpu.empty(noise.nbytes).ptr, noise.ptr, noise.nbytes)]}
    clock, rounds = gpu.clock(), range(1 if options.quick else _ROUNDS)
    laps = [{name: [*map(clock, calls)] for name, calls in ways.items()} for _ in rounds]
    medians = {name: np.median([lap[name] for lap in laps], axis=0) for name in ways}
    times = {name: float(medians[name].min()) for name in ways}
    fastest = {name: calls[medians[name].argmin()] for name, calls in ways.items() if name != "device copy"}
    figures = {"GB/s": nbytes / times["devaddr"] / 1e9, **_host_times(gpu, fastest, options)}
    figures["us a blocking call"] = best_of_each({"call": [blocking]}, options)["call"] * 1e6
    return _result(times, absent, figures)


def copy(pinned: bool, upload: bool, options: Options) -> Result:
    values = np.arange((1 << 16 if options.quick else _NBYTES) // 4, dtype=np.int32)
    with Gpu(options) as gpu:
        locked = gpu.device.pinned_empty(values.shape, values.dtype)
        array = locked if pinned else np.empty_like(values)
        array[:] = locked[:] = values
        address = gpu.enter_context(gpu.mirror(values).view(values.shape, values.dtype))

        def theirs(peer: Peer) -> list[Call]:
            return [partial(peer.upload if upload else peer.download, peer.library.share(values), array)]

        def check_on_host(name: str, call: Call, out: Array = array) -> None:
            out.fill(-1)
            call()
            gpu.synchronize()
            check(name, out, values)

        ours = partial(address.sync_host_to_device if upload else address.sync_device_to_host, array)
        verify = partial(_check_on_device, gpu, address, values) if upload else check_on_host
        ways, absent = _checked(gpu, ours, theirs, verify)
        ends = (address.ptr, locked.ctypes.data) if upload else (locked.ctypes.data, address.ptr)
        bare = partial(gpu.copy, *ends, values.nbytes)
        (verify if upload else partial(check_on_host, out=locked))("the driver", bare)
        times = _wall_times(gpu, ways | {"pinned cuMemcpyAsync": [bare]}, options)
        queue: Callable[[Array], object]
        queue = partial(address.async_host_to_device, hold=True) if upload else address.async_device_to_host
        host = _host_times(gpu, {"devaddr": partial(queue, array)}, options)
    result = _result(times, absent, {"GB/s": values.nbytes / times["devaddr"] / 1e9, **host})
    return result if pinned else _noting_threads(result, options)


def upload_and_convert(options: Options) -> Result:
    case = CONVERSIONS["act_5hd_f16"]
    single, packed, expected = operands(case, True, options)
    values = single.astype(np.float64)  # exact in float32, since PyTorch rounds through that
    with Gpu(options) as gpu:
        address = gpu.enter_context(gpu.mirror(packed).view(values.shape, packed.dtype, case.format))

        def theirs(peer: Peer) -> Iterator[Call]:
            """Send float64 as it is, or first cast it on the host into pinned memory."""
            for dtype in ("float64", "float32", "float16"):
                sent = np.zeros(values.shape, dtype)
                staged = values if dtype == "float64" else gpu.device.pinned_empty(values.shape, dtype)
                cast = [] if staged is values else [partial(peer.host.copy, *map(peer.host.share, (staged, values)))]
                send = partial(peer.upload, peer.library.share(sent), staged)
                for convert in peers.strategies(peer.library, case.blocking, sent, packed, True, by_item=False):
                    yield partial(_in_turn, *cast, send, convert)

        ours, verify = partial(address.sync_host_to_device, values), partial(_check_on_device, gpu, address, expected)
        ways, absent = _checked(gpu, ours, lambda peer: list(theirs(peer)), verify)
        host = _host_times(gpu, {"devaddr": partial(address.async_host_to_device, values, hold=True)}, options)
        return _noting_threads(_result(_wall_times(gpu, ways, options), absent, host), options)


def _checked(
    gpu: Gpu, ours: Call, theirs: Callable[[Peer], list[Call]], verify: Callable[[str, Call], None]
) -> tuple[dict[str, list[Call]], dict[str, str]]:
    """The calls of each contender whose result is right, and why the others are left out."""
    verify("devaddr", ours)
    ways = {"devaddr": [ours]}
    absent: dict[str, str] = {}
    for name, peer in gpu.peers(absent).items():
        with excusing(name, absent):
            calls = theirs(peer)
            for call in calls:
                verify(name, call)
            ways[name] = calls
    return ways, absent


def _check_on_device(gpu: Gpu, out: DeviceAddress, expected: Array, name: str, call: Call) -> None:
    gpu.synchronize()
    out.write_bytes(np.full(out.nbytes, 0xA5, np.uint8))
    call()
    gpu.synchronize()
    check(name, np.frombuffer(out.read_bytes(), np.uint8), bytes_of(expected))


def _in_turn(*calls: Call) -> None:
    for call in calls:
        call()


def _wall_times(gpu: Gpu, ways: dict[str, list[Call]], options: Options) -> dict[str, float]:
    whole: dict[str, list[Call]] = {
        name: [partial(_in_turn, call, gpu.synchronize) for call in calls] for name, calls in ways.items()
    }
    return best_of_each(whole, options)


def _host_times(gpu: Gpu, calls: dict[str, Call], options: Options) -> dict[str, float]:
    """As figures: how long each call keeps its thread, when it only queues work for an idle device."""
    times = best_times(calls, options, settle=partial(_in_turn, gpu.device.synchronize, gpu.synchronize))
    return {"us on the host" + f" in {name}" * (name != "devaddr"): seconds * 1e6 for name, seconds in times.items()}


def _result(times: dict[str, float], absent: dict[str, str], figures: dict[str, float]) -> Result:
    libraries: dict[str, float] = {name: times.pop(name) for name in ("torch", "cupy") if name in times}
    return Result(times.pop("devaddr"), libraries, times, figures, absent)


def _noting_threads(result: Result, options: Options) -> Result:
    note = "one thread fills or empties the staging buffers; by default devaddr uses more, so try --threads"
    return result._replace(notes=[note]) if options.threads == 1 else result


CASES: dict[str, Case] = {
    **{
        f"{name}/{direction}": partial(transform, conversion, direction == "pack")
        for name, conversion in (CONVERSIONS | AWKWARD).items()
        for direction in ("pack", "unpack")
    },
    **{
        f"scaled_{name}/{direction}": partial(scaled, *scheme, direction == "quantize")
        for name, scheme in _SCHEMES.items()
        for direction in ("quantize", "dequantize")
    },
    **{
        f"{memory}/{direction}": partial(copy, memory == "pinned", direction == "upload")
        for memory in ("pinned", "pageable")
        for direction in ("upload", "download")
    },
    "host_f64_5hd_f16/upload": upload_and_convert,
}
