"""Sizes and offsets that do not fit 32 bits."""

import numpy as np
import oracle
import pytest
from oracle import assert_same

import devaddr
from devaddr import DeviceAddress

pytestmark = pytest.mark.large


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    for device in devaddr.devices():
        device.empty_cache()


def test_markers_survive_four_gib_to_the_device_to_a_file_and_back(device, tmp_path):
    values, path = np.zeros(2**30 + 1, "float32"), tmp_path / "large.safetensors"
    values[[0, -1]] = 3, 5
    with DeviceAddress.from_host(values, device=device) as address:
        devaddr.save_weights(path, {"x": address})
    with devaddr.load_weights(path, device=device)["x"] as address:
        path.unlink()
        result = address.sync_device_to_host()
    assert (result[0], result[-1], np.count_nonzero(result)) == (3, 5, 2)


def test_the_host_engine_indexes_past_two_to_the_31():
    values = np.zeros((2**16 + 3, 2**15 + 5), "uint8")
    rows, columns = np.array([[0, 2**16 - 1, 2**16 + 2, 2**16 + 2], [1, 2**15 + 4, 0, 2**15 + 4]])
    values[rows, columns] = 1, 2, 3, 200
    packed = devaddr.pack(values, "FRACTAL_NZ")
    assert packed[columns // 32, rows // 16, rows % 16, columns % 32].tolist() == [1, 2, 3, 200]
    assert np.count_nonzero(packed) == 4
    with pytest.raises(devaddr.CastOverflowError, match=r"200.*\(65538, 32772\)"):
        devaddr.unpack(packed, "FRACTAL_NZ", values.shape, dtype="int8", overflow="raise")
    result = devaddr.unpack(packed, "FRACTAL_NZ", values.shape)
    assert (result[rows, columns].tolist(), np.count_nonzero(result)) == ([1, 2, 3, 200], 4)


def test_a_device_reads_at_offsets_past_two_to_the_32(device):
    """Few values, far apart: a simulator can afford them."""
    block, values = 2**27 + 8, oracle.noise((37, 3, 1, 1), "uint8")
    with DeviceAddress(values.shape, "uint8", devaddr.Format("NC1HWC0", c0=block), device=device) as sparse:
        for n, channels in enumerate(values):
            sparse.write_bytes(channels, n * block)
        assert sparse.nbytes > 2**32
        assert_same(sparse.to(format="HWCN").read_bytes(), oracle.image(values, "HWCN"))
        assert_same(sparse.sync_device_to_host(), values)


def test_a_device_writes_at_indices_past_two_to_the_31(device, simulated):
    if simulated and str(device) != "cpu":
        pytest.skip("the simulator would take ten minutes")
    values = np.zeros((1, 3, 2**15, 2**15 - 1), "uint8")
    values[0, :, 0, 0], values[0, :, -1, -1] = (1, 2, 3), (4, 5, 6)
    with DeviceAddress.from_host(values, device=device) as plain, plain.to(format="CHW4") as blocked:
        assert (blocked.read_bytes(0, 8), blocked.read_bytes(blocked.nbytes - 8)) == (
            bytes([1, 2, 3, 0, 0, 0, 0, 0]),
            bytes([0, 0, 0, 0, 4, 5, 6, 0]),
        )


@pytest.mark.parametrize("format", ["ND", "FRACTAL_NZ"])
def test_a_tensor_of_more_than_two_to_the_32_elements_goes_there_and_back(device, simulated, format):
    if simulated and str(device) != "cpu" and format != "ND":
        pytest.skip("the simulator's kernel would take twenty minutes")
    values = np.zeros((2**16 + 3, 2**16 + 5), "uint8")
    rows, columns = np.array([[0, 2**15, 2**16, 2**16 + 2], [1, 7, 0, 2**16 + 4]])
    values[rows, columns] = 1, 2, 3, 4
    with DeviceAddress.from_host(values, format=format, device=device) as address:
        last = (2**16 + 4) // 32 * (2**16 + 16) * 32 + (2**16 + 2) * 32 + 4 if format != "ND" else values.size - 1
        assert address.read_bytes(last, 1) == b"\4"
        result = address.async_device_to_host().wait()
    assert (result[rows, columns].tolist(), np.count_nonzero(result)) == ([1, 2, 3, 4], 4)
