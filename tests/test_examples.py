"""The programs in docs/examples do what they say."""

from pathlib import Path

import pytest
from support import is_cuda, run_python

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


def output(name, device):
    result = run_python("-W", "error", EXAMPLES / name, device=device)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_the_pipeline_delivers_every_batch_in_order(device):
    assert output("pipeline.py", device) == [f"step {step}: mean {step}.0" for step in range(6)]


def test_the_tensor_class_runs_its_own_kernel(device):
    if device != "cpu" and not is_cuda(device):
        pytest.skip("the example has kernels for cpu and CUDA")
    assert output("tensor.py", device) == ["[[2.5, 4.5], [6.5, 8.5]]"]
