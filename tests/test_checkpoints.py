"""`load_weights` under a limit, and sharded checkpoints."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import PATIENCE, assert_holds, fill_kernel, has_pointers, need_simulator, run_script, settled, whereabouts

from devaddr import FileFormatError, load_weights, save_weights

SIZE = 64 * 64 * 4
WEIGHTS = {f"w{n}": np.random.default_rng(n).standard_normal((64, 64), np.float32) for n in range(8)}


@pytest.fixture
def checkpoint(device, tmp_path):
    assert settled(device).allocated == 0, "an earlier test left an address behind"
    save_file(WEIGHTS, path := tmp_path / "model.safetensors")
    os.utime(path, (0, 0))  # so that a change shows, however coarse the clock
    yield path
    device.set_memory_limit()


@pytest.fixture
def index(checkpoint):
    """The same weights, in two shards."""
    shards = {name: f"parts/{n % 2}.safetensors" for n, name in enumerate(WEIGHTS)}
    (checkpoint.parent / "parts").mkdir()
    for shard in set(shards.values()):
        save_file({name: WEIGHTS[name] for name in shards if shards[name] == shard}, checkpoint.parent / shard)
    path = checkpoint.with_name("model.safetensors.index.json")
    path.write_text(json.dumps({"metadata": {"total_size": 8 * SIZE}, "weight_map": shards}))
    return path


def overwrite_last_weight(path):
    with open(path, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"oops")


def assert_all_hold(weights, dtype=np.float32):
    assert list(weights) == list(WEIGHTS)
    for name, address in weights.items():
        assert_holds(address, WEIGHTS[name].astype(dtype))


@pytest.mark.parametrize("source", ["checkpoint", "index"])
def test_unchanged_weights_fall_back_on_the_checkpoint_with_no_second_copy(device, written, source, request):
    path = request.getfixturevalue(source)
    device.set_memory_limit(2 * SIZE, SIZE)
    weights = load_weights(path, device=device)
    assert [address.location for address in weights.values()] == ["file"] * 6 + ["device"] * 2
    for address in weights.values():
        # The borrower may have written it, but has not.
        address.__dlpack__() if has_pointers(device) else whereabouts(address)
    assert_all_hold(weights)
    stats = device.memory_stats()
    assert (stats.peak, stats.offloaded_host, stats.offloaded_file, written) == (2 * SIZE, 0, 6 * SIZE, [])


def test_converted_weights_stream_through_both_limits(device, checkpoint, written):
    device.set_memory_limit(SIZE, SIZE)
    weights = load_weights(checkpoint, device=device, dtype="float16", format="FRACTAL_NZ")
    assert [address.location for address in weights.values()] == ["file"] * 4 + ["host"] * 2 + ["device"] * 2
    assert (device.memory_stats().peak, sum(written)) == (SIZE, 2 * SIZE)
    assert_all_hold(weights, np.float16)


def test_a_device_that_runs_out_midway_still_converts(device, tmp_path):
    need_simulator(device)
    save_file({f"w{n}": np.full(1 << 16, n, np.float32) for n in range(3)}, tmp_path / "model.safetensors")
    script = f"""
        weights = devaddr.load_weights({str(tmp_path / "model.safetensors")!r}, dtype="float64")
        print([np.unique(weight).tolist() for weight in weights.values()])
    """
    done = run_script(script, device, CUDASIM_MEMORY=str(3 << 19))  # which the weights would fill to the byte
    assert (done.stdout, done.stderr) == ("[[0.0], [1.0], [2.0]]\n", "")


def test_one_weight_is_offloaded_without_the_rest(device, checkpoint):
    weights = load_weights(checkpoint, device=device)
    weights["w3"].offload().wait(PATIENCE)
    assert [name for name, address in weights.items() if address.location != "device"] == ["w3"]
    assert device.memory_stats().allocated == 7 * SIZE
    assert_all_hold(weights)


def test_changed_weights_go_to_the_spill_file_and_never_to_the_checkpoint(device, checkpoint):
    original = checkpoint.read_bytes()
    resident, evicted, *_ = load_weights(checkpoint, device=device).values()
    with resident.use() as pointer:
        fill_kernel(device.default_stream, pointer, 1, 4)
    device.set_memory_limit(0)
    evicted.write_bytes(b"\1\1\1\1")
    for address in (resident, evicted):
        assert address.location == "file" and address.read_bytes() == b"\1\1\1\1" + WEIGHTS[address.name].tobytes()[4:]
    assert checkpoint.read_bytes() == original


@pytest.mark.parametrize(
    ("change", "message"), [(overwrite_last_weight, "has changed"), (lambda path: os.truncate(path, SIZE), "truncated")]
)
def test_a_checkpoint_that_changed_under_an_evicted_weight_raises(device, checkpoint, change, message):
    weight = load_weights(checkpoint, device=device)["w7"]
    weight.offload("file").wait(PATIENCE)
    change(checkpoint)
    for read in (weight.sync_device_to_host, weight.prefetch().wait):
        with pytest.raises(FileFormatError, match=f"model.safetensors.* {message}"):
            read()


def test_a_resident_weight_does_not_fall_back_on_a_changed_checkpoint(device, checkpoint):
    weights = load_weights(checkpoint, device=device)
    overwrite_last_weight(checkpoint)
    device.set_memory_limit(0, 0)
    assert_all_hold(weights)


def test_evicted_weights_outlive_the_name_of_their_checkpoint(device, checkpoint):
    device.set_memory_limit(SIZE)
    weights = load_weights(checkpoint, device=device)
    save_weights(checkpoint, {"only": weights["w0"]})
    np.testing.assert_array_equal(load_file(checkpoint)["only"], WEIGHTS["w0"])
    checkpoint.unlink()
    assert_all_hold(weights)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_only_an_unconverted_weight_keeps_its_checkpoint_open(device, checkpoint):
    def is_open():
        return any(os.path.realpath(f"/proc/self/fd/{fd}") == str(checkpoint) for fd in os.listdir("/proc/self/fd"))

    weights = load_weights(checkpoint, device=device, dtype=lambda name, *_: None if name == "w0" else "float16")
    assert is_open()
    weights["w0"].free()
    assert not is_open()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not the JSON index"),
        ("[]", "no 'weight_map'"),
        ('{"weight_map": {"w0": 1}}', "no 'weight_map'"),
        ('{"weight_map": {"w0": "../model.safetensors"}}', "not within its folder"),
        ('{"weight_map": {"w0": "/model.safetensors"}}', "not within its folder"),
        ('{"weight_map": {"w1": "parts/0.safetensors"}}', "'w1' in .*0.safetensors, which does not hold it"),
    ],
)
def test_a_bad_index_is_refused(device, index, text, message):
    index.write_text(text)
    with pytest.raises(FileFormatError, match=message):
        load_weights(index, device=device)


def test_an_index_is_known_by_its_extension_in_any_case(device, index):
    assert_all_hold(load_weights(index.rename(index.with_suffix(".JSON")), device=device))


def test_a_missing_shard_is_named(device, index):
    (index.parent / "parts/1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"1\.safetensors"):
        load_weights(index, device=device)
