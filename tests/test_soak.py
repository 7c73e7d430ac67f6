"""A moment of the soak in tests/soak, which is meant to run for minutes."""

import re
import sys
from pathlib import Path

import pytest
from support import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_short_soak_is_clean(device):
    if device != "cpu":
        pytest.skip("a device would spend the moment compiling its kernels")
    result = run_python(Path(__file__).with_name("soak"), "--seconds", 0.7, device=device)
    assert result.returncode == 0, result.stderr
    assert re.search(r"passed: .* operations", result.stdout)
