"""The CUDA kernels of scaled tensors: that they compile, and the shapes and values that take each of their paths."""

import numpy as np
import oracle
import pytest
from scaled_oracle import Scheme, dequantize, encode, quantize
from support import driver_calls, need_cuda, need_kernels, need_simulator

from devaddr import DeviceAddress

pytest.importorskip("cuda.bindings.nvrtc")

from devaddr.backends.cuda import nvrtc, scaled
from devaddr.dtypes import resolve
from devaddr.layout.layout import device_element

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"


@pytest.fixture
def gpu(device):
    need_cuda(device)
    need_kernels(device)
    return device


def normal(shape, dtype):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(shape) * 2.0 ** rng.integers(-3, 4, shape)).astype(dtype)


def launches(simulated):
    return driver_calls("cuLaunchKernel")["cuLaunchKernel"] if simulated else 0


@pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")
@pytest.mark.parametrize(("kernel", "capability"), [("quantize", 75), ("quantize", 90), ("dequantize", 75)])
def test_a_known_gpu_gets_a_cubin(kernel, capability):
    elements = (device_element(resolve(name)) for name in ("bfloat16", E4M3, "float32"))
    variant = scaled.Variant(kernel, *elements, None, "absmax" if kernel == "quantize" else None, None)
    assert scaled.build(variant, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("shape", "block", "steps"),
    [
        ((19, 352), (32,), 1),  # several blocks in a warp
        ((200, 136), (128, 128), 1),  # ragged on both axes
        ((3, 20_000), (None,), 1),  # a block that is read twice
        ((70, 264), (None, 1), 1),  # a block for each element of a vector
        ((5, 6, 24), (2, 4, 24), 1),
        ((9, 301), (2, 37), 1),  # no row is aligned, and blocks share bytes
        ((2, 4001), (None,), 1),
        ((260, 520), (None, None), 4),  # a block that several blocks of threads share
        ((2100, 64), (None, 1), 4),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("real", "values", "scales", "rule"),
    [("bfloat16", E4M3, "float32", "absmax"), ("float32", "uint4", "float16", "minmax")],
)
def test_any_block_is_exact_and_takes_few_launches(gpu, simulated, shape, block, steps, real, values, scales, rule):
    scheme, x = Scheme(values, block, scales, rule), normal(shape, real)
    expected = quantize(scheme, x)
    plain = DeviceAddress.from_host(x, device=gpu)
    address = DeviceAddress(shape, values, device=gpu, scaling=scheme.scaling())
    before = launches(simulated)
    address.sync_device_to_device(plain)
    if simulated and values == E4M3:  # 4-bit parts may go through scratch
        assert launches(simulated) - before == steps
    for name, part in expected.items():
        oracle.assert_same(np.asarray(getattr(address, name)), part, note=name)
    plain.sync_device_to_device(address)
    oracle.assert_same(np.asarray(plain), dequantize(scheme, **expected).astype(real))


@pytest.mark.parametrize("values", [E4M3, E2M1, "int8"])
def test_quotients_beside_a_tie_round_as_after_a_true_division(gpu, values):
    codes = np.arange(16 if values == E2M1 else 256, dtype=np.uint8).view(values).astype(np.float32)
    steps = np.unique(codes[np.isfinite(codes)])
    ties = np.resize([*(steps[1:] + steps[:-1]) / 2, 0.0, -0.0], 256).astype(np.float32)
    rng = np.random.default_rng(0)
    scales = (rng.uniform(1, 2, (48, 1)) * 2.0 ** rng.integers(-110, 100, (48, 1))).astype(np.float32)
    x = ties * scales
    x = np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)], axis=1)
    scheme = Scheme(values, (None,), rule=None)
    address = DeviceAddress(x.shape, values, device=gpu, scaling=scheme.scaling())
    address.scales.sync_host_to_device(scales)
    address.sync_device_to_device(DeviceAddress.from_host(x, device=gpu))
    oracle.assert_same(np.asarray(address.values), encode(scheme, x, scales, 0))


def test_a_new_shape_or_block_compiles_nothing(gpu):
    need_simulator(gpu)

    def round_trip(shape, block):
        plain = DeviceAddress.from_host(normal(shape, "bfloat16"), device=gpu)
        plain.sync_device_to_device(plain.to(dtype=E4M3, scaling=Scheme(E4M3, block).scaling()))
        return driver_calls("cuModuleLoadData")

    assert round_trip((8, 64), (32,)) == round_trip((7, 33), (None, 1)) == round_trip((3, 5, 16), (2, 2, 16))
