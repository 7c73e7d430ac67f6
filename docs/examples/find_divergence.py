"""Record ResNet-50 in float32, and again as a bfloat16 port with one weight in the wrong layout; then find it.

Needs `pip install torch transformers`, and downloads about 100 MB once. With a directory as its argument, it leaves
the runs and an HTML report there.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from devaddr import debug

FAULTY = "encoder.stages.1.layers.1.layer.1.convolution"


def load_resnet():
    transformers.logging.set_verbosity_error()
    return transformers.AutoModel.from_pretrained("microsoft/resnet-50").eval()


def record(model, image, folder):
    with debug.Recorder(folder) as recorder, torch.no_grad():
        recorder.watch(model)
        model(image.to(model.dtype))
    save_file(model.state_dict(), folder.with_suffix(".safetensors"))


def diff(*args):
    """Run `devaddr diff`, show what it prints, and return its exit status and its JSON."""
    command = [sys.executable, "-m", "devaddr", "diff", *map(str, args)]
    print("\n$ devaddr diff", *(Path(arg).name for arg in args), flush=True)
    status = subprocess.run(command).returncode
    return status, json.loads(subprocess.run([*command[:6], "--json"], capture_output=True).stdout)


def main(folder):
    model = load_resnet()
    image = torch.randn((1, 3, 64, 64), generator=torch.Generator().manual_seed(3))
    record(model, image, folder / "float32")
    record(model.bfloat16(), image, folder / "bfloat16")

    # The fault: an exporter hands over one kernel in TensorFlow's order, and the port takes it for PyTorch's.
    kernel = model.get_submodule(FAULTY).weight
    kernel.data = kernel.permute(2, 3, 1, 0).reshape(kernel.shape)
    record(model, image, folder / "faulty")

    status, found = diff(folder / "bfloat16", folder / "float32")
    assert status == 0 and FAULTY in (tensor["name"] for tensor in found["tensors"])
    status, found = diff(folder / "faulty", folder / "float32", "--html", folder / "report.html")
    assert (status, found["first_divergence"], found["largest_jump"]) == (1, FAULTY, FAULTY)
    status, found = diff(folder / "faulty.safetensors", folder / "float32.safetensors")
    (weight,) = (tensor for tensor in found["tensors"] if not tensor["passed"])
    assert (status, weight["name"]) == (1, f"{FAULTY}.weight")
    assert weight["diagnosis"] == ["A holds the values of B in the layout HWCN"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if sys.argv[1:] else scratch))
