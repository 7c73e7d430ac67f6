"""The CUDA kernels: that they compile, how plans are tiled, and the shapes that take each path of the tiling."""

from __future__ import annotations

import itertools
import locale
import math

import numpy as np
import oracle
import pytest
from support import driver_calls, need_cuda, need_kernels, run_script

from devaddr import DeviceAddress
from devaddr.dtypes import Array, resolve
from devaddr.errors import DeviceError
from devaddr.layout.format import Format
from devaddr.layout.layout import Element, device_layout
from devaddr.layout.plan import plan

pytest.importorskip("cuda.bindings.nvrtc")

from devaddr.backends.cuda import nvrtc
from devaddr.backends.cuda.kernels import Variant, build, schedule

needs_nvrtc = pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")

# Each kind of type is here as a source and as a destination, packed ones too.
CASTS = [
    ("float32", "float16"),
    ("float16", "bfloat16"),
    ("bfloat16", "float8_e4m3fn"),
    ("float4_e2m1fn", "int4"),
    ("int4", "float8_e8m0fnu"),
    ("float8_e8m0fnu", "bool"),
    ("bool", "float64"),
    ("float64", "int64"),
    ("uint64", "float32"),
]


def variant(src: str, dst: str) -> Variant:
    return Variant.of(*(Element(dtype, packed=dtype.bits == 4) for dtype in map(resolve, (src, dst))))


@needs_nvrtc
@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize(("src", "dst"), CASTS)
def test_a_known_gpu_gets_a_cubin(src: str, dst: str, capability: int) -> None:
    assert build(variant(src, dst), capability).startswith(b"\x7fELF")


@needs_nvrtc
def test_compiling_leaves_the_locale_alone() -> None:
    usual = locale.setlocale(locale.LC_CTYPE)
    try:
        locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        nvrtc.compile("__global__ void nothing() {}", {}, {}, 90)
        assert locale.getencoding() == "UTF-8"
    finally:
        locale.setlocale(locale.LC_CTYPE, usual)


@needs_nvrtc
def test_a_newer_gpu_gets_ptx_with_no_division_or_local_memory() -> None:
    ptx = build(variant("int8", "int8"), 990).decode()
    assert ".entry transform" in ptx
    assert not [word for word in ("div.", "rem.", ".local") if word in ptx]


@needs_nvrtc
def test_a_failed_compilation_says_why() -> None:
    with pytest.raises(DeviceError, match="undeclared_name"):
        nvrtc.compile("__global__ void kernel() { undeclared_name(); }", {}, {}, 90)


@pytest.mark.parametrize(
    ("driver", "compiler", "remedy"),
    [(12040, None, "cuda12"), (13000, None, "cuda13"), (12080, (13, 0), "cuda12"), (13000, (12, 9), None)],
)
def test_an_unusable_compiler_names_the_extra(
    monkeypatch: pytest.MonkeyPatch, driver: int, compiler: tuple[int, int] | None, remedy: str | None
) -> None:
    monkeypatch.setattr(nvrtc, "call", lambda _: driver)
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    reason = nvrtc.unusable()
    assert reason is None if remedy is None else f"devaddr[{remedy}]" in str(reason)


def test_similar_dtypes_share_a_kernel() -> None:
    assert variant("float8_e5m2", "int2") == variant("float6_e2m3fn", "uint1")
    assert variant("complex64", "complex32") == variant("float32", "float16")
    assert variant("float32", "float32") == variant("int32", "int32")


def written(offset, run, rows, grid) -> Array:
    """The offset of every byte that a job's tiles store."""
    moves = [np.arange(size) * stride for size, stride in ((run, 1), *rows)]
    for tiles, step, overlap, stride in grid:
        starts = np.arange(tiles) * step
        starts[-1] -= overlap
        moves.append(starts * stride)
    return np.ravel(sum(np.ix_(*moves), np.array(offset)))


@pytest.mark.parametrize(
    ("shape", "name"),
    list(itertools.product([(2, 17, 55, 55), (65, 3, 7, 7)], ["NHWC", "NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])),
)
def test_tiles_cover_the_destination_and_repeat_little(shape: tuple[int, ...], name: str) -> None:
    src = device_layout(shape, resolve("float32"), Format("ND"))
    dst = device_layout(shape, resolve("float16"), Format(name))
    counts = np.bincount(np.concatenate([written(*job) for job in schedule(plan(src, dst)).jobs()]))
    assert len(counts) == dst.nbytes and counts.all()
    assert counts.mean() < 1.25


def test_a_job_has_no_more_tiles_than_a_launch_can_number() -> None:
    src, dst = (device_layout((2**42,), resolve(dtype), Format("ND")) for dtype in ("float32", "float16"))
    offsets, runs, _, grids = zip(*schedule(plan(src, dst)).jobs())
    tiles = [math.prod(axis[0] for axis in grid) for grid in grids]
    assert max(tiles) <= 2**27
    assert [*offsets, dst.nbytes] == [0, *itertools.accumulate(map(math.prod, zip(tiles, runs)))]


@pytest.mark.parametrize(
    ("shape", "format", "dtype"),
    [
        ((1, 1001, 8, 8), "NHWC", "uint8"),  # tiles that overlap by a sector
        ((7, 3, 7, 2), "COL32", "float32"),  # aligned rows, cut in shared memory, which must not overlap
        ((70, 266), "FRACTAL_NZ", "uint8"),  # blocks and their remainder in one tile
        ((21, 23, 1, 1), "OIhw4i16o4i", "uint8"),  # two remainders
        ((43, 101), "COL32_2R_4R4", "uint8"),  # dozens of boxes
        ((5, 19, 3, 3), "C1HWNCoC0", "float32"),  # zeros around a diagonal
        ((48, 2, 3, 3), Format("FRACTAL_Z", groups=24), "float32"),
        ((139, 3, 5, 5), "HWCN", "int4"),  # rows that share bytes
        ((1, 1501, 8, 16), "NHWC", "int4"),
    ],
    ids=str,
)
def test_an_odd_shape_is_exact_and_takes_one_launch(device, simulated, shape, format, dtype):
    need_kernels(device)

    def launches():
        return driver_calls("cuLaunchKernel")["cuLaunchKernel"] if simulated else 0

    need_cuda(device)
    values = oracle.noise(shape, dtype)
    src = DeviceAddress.from_host(values, device=device)
    for layout in (format, "ND"):
        dst = DeviceAddress(shape, dtype, layout, device=device)
        dst.write_bytes(np.full(dst.nbytes, 0xFF, np.uint8))
        before = launches()
        dst.sync_device_to_device(src)
        assert not simulated or launches() == before + 1
        oracle.assert_same(dst.read_bytes(), oracle.image(values, layout))
        src = dst


def test_a_second_process_finds_its_kernel_on_disk(device, tmp_path):
    need_cuda(device)
    need_kernels(device)
    script = """
        from cuda.bindings import nvrtc
        compilations, compile = [], nvrtc.nvrtcCompileProgram
        nvrtc.nvrtcCompileProgram = lambda *args: compilations.append(1) or compile(*args)
        print(np.asarray(DeviceAddress.from_host(np.float32([1, 2])).to(dtype="float16")).tolist(), len(compilations))
    """

    def compilations(folder):
        done = run_script(script, device, DEVADDR_CACHE_DIR=str(folder))
        assert (done.stderr, done.stdout[:11]) == ("", "[1.0, 2.0] ")
        return int(done.stdout[11:])

    assert [compilations(tmp_path / "new"), compilations(tmp_path / "new")] == [1, 0]
    (file,) = (tmp_path / "new").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert [compilations(tmp_path / "new"), compilations(tmp_path / "new")] == [1, 0]
    assert compilations(file / "no folder can be made here") == 1
