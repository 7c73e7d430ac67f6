"""Record ResNet-50 in float32, and again as a float16 port with one weight in the wrong layout; then find it.

Needs `pip install torch huggingface_hub safetensors`, and downloads about 100 MB once. With a
directory as its argument, it leaves the runs and an HTML report there.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import devaddr
from devaddr import DeviceAddress, debug

FAULTY = "layer2.1.conv2"


def forward(weights, image, dtype, recorder, format="DefaultFormat"):
    """Like most accelerators, it stores each result as `dtype` and computes in float32."""

    def stored(name, x):
        address = DeviceAddress.from_host(x, dtype, format if x.ndim == 4 else "DefaultFormat", name=name)
        recorder.record(address)
        return torch.from_numpy(address.sync_device_to_host(dtype="float32"))

    def parameter(name):
        return torch.from_numpy(weights[name].sync_device_to_host(dtype="float32"))

    def layer(conv, norm, x, stride=1):
        kernel = parameter(f"{conv}.weight")
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (parameter(f"{norm}.{part}") for part in ("running_mean", "running_var", "weight", "bias"))
        return stored(conv, F.batch_norm(x, *parts))

    x = F.max_pool2d(layer("conv1", "bn1", stored("image", image), 2).relu(), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for number in range(blocks):
            block, stride = f"layer{stage}.{number}", 2 if number == 0 and stage > 1 else 1
            y = layer(f"{block}.conv1", f"{block}.bn1", x).relu()
            y = layer(f"{block}.conv2", f"{block}.bn2", y, stride).relu()
            y = layer(f"{block}.conv3", f"{block}.bn3", y)
            x = (y + (x if number else layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride))).relu()
    stored("fc", F.linear(x.mean((2, 3)), parameter("fc.weight"), parameter("fc.bias")))


def diff(*args):
    """Run `devaddr diff`, show what it prints, and return its exit status and its JSON."""
    command = [sys.executable, "-m", "devaddr", "diff", *map(str, args)]
    print("\n$ devaddr diff", *(Path(arg).name for arg in args), flush=True)
    status = subprocess.run(command).returncode
    return status, json.loads(subprocess.run([*command[:6], "--json"], capture_output=True).stdout)


def main(folder):
    checkpoint = hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    image = np.random.default_rng(3).standard_normal((1, 3, 96, 96), np.float32)
    with debug.Recorder(folder / "float32") as recorder:
        forward(devaddr.load_weights(checkpoint), image, "float32", recorder)

    def half(name, shape, dtype):
        return "float16" if len(shape) > 1 else None  # the statistics of batch norm stay float32

    weights = devaddr.load_weights(checkpoint, dtype=half, format=lambda _, shape, __: {4: "FRACTAL_Z"}.get(len(shape)))
    with debug.Recorder(folder / "float16") as recorder:
        forward(weights, image, "float16", recorder, "NC1HWC0")

    # The fault: an exporter hands over one kernel in TensorFlow's order, and the port takes it for PyTorch's.
    kernel = load_file(checkpoint)[f"{FAULTY}.weight"]
    weights[f"{FAULTY}.weight"].sync_host_to_device(kernel.transpose(2, 3, 1, 0).reshape(kernel.shape))
    devaddr.save_weights(folder / "faulty.safetensors", weights)
    with debug.Recorder(folder / "faulty") as recorder:
        forward(weights, image, "float16", recorder, "NC1HWC0")

    status, found = diff(folder / "float16", folder / "float32")
    assert (status, len(found["tensors"])) == (0, 55)
    status, found = diff(folder / "faulty", folder / "float32", "--html", folder / "report.html")
    assert (status, found["first_divergence"]) == (1, FAULTY)
    status, found = diff(folder / "faulty.safetensors", checkpoint)
    (weight,) = (tensor for tensor in found["tensors"] if not tensor["passed"])
    assert (status, weight["name"]) == (1, f"{FAULTY}.weight")
    assert weight["diagnosis"] == ["A holds the values of B in the layout HWCN"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
