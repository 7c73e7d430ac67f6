"""The bytes that other implementations of these formats produce. The vectors lie beside the checkout."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import assert_same

import devaddr
from devaddr import DeviceAddress

PATH = Path(__file__).resolve().parents[2] / "shared" / "vectors" / "formats.json"
pytestmark = pytest.mark.skipif(not PATH.exists(), reason="the shared vectors are absent")


@pytest.fixture(scope="module")
def vectors():
    """Each case, with its input and its format."""
    file, found = json.loads(PATH.read_text()), []
    for case in file["cases"]:
        modulus = file["input_modulus"].get(case["dtype"], file["input_modulus"]["default"])
        values = (np.arange(math.prod(case["shape"])) % modulus + 1).astype(case["dtype"]).reshape(case["shape"])
        options = {"groups": case["groups"], "c0": case.get("c0"), "axes": case.get("reshape_type")}
        found.append((case, values, devaddr.Format(case["format"], **options)))
    assert found
    return found


def check(case, shape, data):
    assert (list(shape), hashlib.sha256(data).hexdigest()) == (case["device_shape"], case["sha256"]), case["id"]


def test_the_oracle_matches_the_vectors(vectors):
    for case, values, format in vectors:
        if format.name in oracle.PATTERNS:
            packed = oracle.pack(values, format)
            check(case, packed.shape, packed.tobytes())


def test_pack_matches_the_vectors(vectors):
    for case, values, format in vectors:
        packed = devaddr.pack(values, format)
        check(case, packed.shape, packed.tobytes())
        assert_same(devaddr.unpack(packed, format, values.shape), values, note=case["id"])


def test_a_device_matches_the_vectors(device, vectors):
    for case, values, format in vectors:
        uploaded = DeviceAddress.from_host(values, format=format, device=device)
        converted = DeviceAddress.from_host(values, device=device).to(format=format)
        for address in (uploaded, converted):
            check(case, address.device_shape, address.read_bytes())
        assert_same(uploaded.sync_device_to_host(), values, note=case["id"])
        assert_same(converted.to(format="ND").read_bytes(), values.tobytes(), note=case["id"])
