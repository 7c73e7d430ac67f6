"""Load ResNet-50 into blocked float16 formats, and run one of its convolutions on the packed bytes.

Needs `pip install huggingface_hub safetensors`, and downloads about 100 MB once.
"""

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

import devaddr

LAYER = "layer1.0.conv2.weight"  # 3x3, from 64 channels to 64


def device_format(name, shape, dtype):
    return {4: "FRACTAL_Z", 2: "FRACTAL_NZ"}.get(len(shape))  # None leaves the others as they are


def packed(address):
    """The bytes of an address as a kernel would see them, widened for arithmetic."""
    return np.frombuffer(address.read_bytes(), np.float16).reshape(address.device_shape).astype(np.float64)


def plain_convolution(x, weight):
    windows = sliding_window_view(x, weight.shape[2:], axis=(2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weight, optimize=True)


def blocked_convolution(x, weight, kernel):
    """NC1HWC0 input and FRACTAL_Z weight in, NC1HWC0 out. Nothing is unpacked."""
    windows = sliding_window_view(x, kernel, axis=(2, 3))  # n, c1, h, w, c0, i, j
    fractals = weight.reshape(-1, *kernel, *weight.shape[1:])  # c1, i, j, o1, o0, c0
    return np.einsum("nchwkij,cijopk->nohwp", windows, fractals, optimize=True)


def main():
    path = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    weights = devaddr.load_weights(path, dtype="float16", format=device_format)
    for name in ("conv1.weight", LAYER, "fc.weight"):
        address = weights[name]
        print(f"{name}: {address.shape} lies on {address.device} as {address.format} {address.device_shape}")

    expected = {name: a.astype(np.float16) if a.dtype.kind == "f" else a for name, a in load_file(path).items()}
    for name, array in expected.items():
        assert weights[name].sync_device_to_host().tobytes() == array.tobytes(), name
    print(f"All {len(expected)} tensors read back bit-equal to NumPy's cast.")

    weight = weights[LAYER]
    x = np.random.default_rng(0).standard_normal((1, weight.shape[1], 56, 56)).astype(np.float16)
    activation = devaddr.DeviceAddress.from_host(x, format="NC1HWC0")
    blocked = blocked_convolution(packed(activation), packed(weight), weight.shape[2:])
    plain = plain_convolution(x.astype(np.float64), expected[LAYER].astype(np.float64))
    np.testing.assert_allclose(devaddr.unpack(blocked, "NC1HWC0", plain.shape), plain, rtol=0, atol=1e-9)
    print(f"{LAYER}, run on the packed bytes, matches a plain convolution in all {plain.size} outputs.")


if __name__ == "__main__":
    main()
