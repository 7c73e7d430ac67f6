"""The programs in docs/examples do what they say."""

import re
from pathlib import Path

import numpy as np
import pytest
from support import is_cuda, need_kernels, run_python

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


def output(name, device, *arguments):
    result = run_python("-W", "error", EXAMPLES / name, *arguments, device=device)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_pipeline_delivers_every_batch_in_order(device):
    assert output("pipeline.py", device) == [f"step {step}: mean {step}.0" for step in range(6)]


def first_losses():
    """Two steps of the example's training, with the gradients written out, in float64."""
    random = np.random.default_rng(0)
    weights, biases = [random.normal(0, 128**-0.5, (128, 128)) for _ in range(3)], np.zeros((3, 128))
    for x in random.standard_normal((4, 32, 128), np.float32)[:2]:
        layers = [x]
        for number in range(3):
            layers.append(np.maximum(layers[-1] @ weights[number] + biases[number], 0 if number < 2 else -np.inf))
        yield ((layers[3] - x) ** 2).sum() / 2
        grad = 0.002 * (layers[3] - x)
        for number in (2, 1, 0):
            biases[number] -= grad.sum(0)
            change, grad = layers[number].T @ grad, grad @ weights[number].T * (layers[number] > 0)
            weights[number] -= change


def test_the_tensor_class_trains_with_its_own_kernels(device):
    need_kernels(device)
    if device != "cpu" and not is_cuda(device):
        pytest.skip("the example has kernels for cpu and CUDA")
    arrays, addresses = (re.search(r"from (\S+) to (\S+),", line).groups() for line in output("tensor.py", device, 2))
    assert arrays == addresses or is_cuda(device)
    np.testing.assert_allclose(np.float64(addresses), list(first_losses()), rtol=1e-5)
