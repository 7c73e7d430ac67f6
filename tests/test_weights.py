"""Weights files: valid safetensors, exact on the way back, atomic, and suspicious of what they read."""

import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import oracle
import pytest
import safetensors.numpy
from oracle import assert_same

import devaddr
from devaddr import DeviceAddress, FileFormatError, Format, load_weights, save_weights

FIXTURE = Path(__file__).parent / "fixtures" / "weights-v1.safetensors"
TILES = "... (r1 r0:2) (c1 v:4) -> ... r1 c1 r0 v"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def split(data):
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def join(header, body):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def described(addresses):
    return [(name, a.shape, a.dtype, a.format, a.read_bytes()) for name, a in addresses.items()]


def test_every_dtype_and_format_comes_back_as_it_was(device, path):
    cases = [((3, 5), dtype, format) for dtype in oracle.DTYPES for format in ("ND", "FRACTAL_NZ")]
    cases += [((2, 3, 2, 1, 2)[: oracle.ranks(name)[-1]], "float16", name) for name in oracle.PATTERNS]
    cases += [
        (shape, dtype, "ND") for shape in ((), (0,), (2, 0, 3), (3, 2)) for dtype in ("int4", "float4_e2m1fn", "f4")
    ]
    cases += [((4, 2, 1, 1), "int8", Format("FRACTAL_Z", groups=2, c0=8)), ((4, 2), "int8", Format("NHWC", axes="NC"))]
    cases += [((5, 2, 1), "int8", "Owi4o")]
    saved = {
        f'"é{i}': DeviceAddress.from_host(oracle.noise(shape, dtype), format=format, device=device)
        for i, (shape, dtype, format) in enumerate(cases)
    }
    saved["words"] = DeviceAddress.from_host([["", "é"], ["a\0b", "c"]], device=device)
    saved["no words"] = DeviceAddress((2,), "string", device=device)
    saved["never written"] = DeviceAddress((3, 3), "int16", device=device)
    saved["tied"] = saved['"é20']
    save_weights(path, saved)
    loaded = load_weights(path, device=device)
    assert described(loaded) == described(saved)
    assert all((address.name, address.device) == (name, device) for name, address in loaded.items())
    assert np.asarray(loaded["words"]).tolist() == [["", "é"], ["a\0b", "c"]]
    theirs = {name: bytes(tensor["data"]) for name, tensor in safetensors.deserialize(path.read_bytes())}
    assert theirs == {name: address.read_bytes() for name, address in saved.items()}


def test_safetensors_sees_the_device_shape(device, path):
    values = oracle.noise((3, 5, 2, 2), "float16")
    save_weights(path, {f: DeviceAddress.from_host(values, format=f, device=device) for f in ("ND", "FRACTAL_Z")})
    for format, array in safetensors.numpy.load_file(path).items():
        assert_same(array, oracle.pack(values, format))
    save_weights(path, {})
    assert safetensors.numpy.load_file(path) == load_weights(path, device=device) == {}


def test_a_foreign_file_is_converted_on_the_way_in(device, path):
    conv, half = oracle.before_and_after((5, 3, 2, 2), "float32", "float16")
    fits = np.isfinite(half)
    conv, half, steps = np.where(fits, conv, 0), np.where(fits, half, 0), np.array(1 << 40)
    safetensors.numpy.save_file({"conv": conv, "steps": steps}, path, {"format": "pt"})
    loaded = load_weights(
        path, device=device, dtype=np.float16, format=lambda name, shape, dtype: "FRACTAL_Z" if shape else None
    )
    assert_same(loaded["conv"].read_bytes(), oracle.image(half, "FRACTAL_Z"))
    assert_same(np.asarray(loaded["steps"]), steps)
    save_weights(path, loaded)
    asked = []
    again = load_weights(path, device=device, format="NHWC", dtype=lambda *tensor: asked.append(tensor))
    assert asked == [("conv", conv.shape, np.dtype("float16"))]
    assert_same(again["conv"].read_bytes(), oracle.image(half, "NHWC"))


def test_a_tensor_of_several_windows_is_converted_and_outlives_its_file(device, path):
    values = oracle.noise((1100, 1030), "float32")
    save_weights(path, {"x": DeviceAddress.from_host(values, device=device)})
    loaded = load_weights(path, device=device, format="FRACTAL_NZ")
    path.write_bytes(b"")
    assert_same(loaded["x"].read_bytes(), oracle.image(values, "FRACTAL_NZ"))


def test_tensors_of_every_size_are_converted_into_used_memory(device, path):
    shapes = [(0, 3), (3, 5), (130, 127), (1024, 1024), (7, 1)]  # read whole or streamed, by device
    arrays = {str(shape): oracle.noise(shape, "float32") for shape in shapes}
    safetensors.numpy.save_file(arrays, path)
    for format in ("FRACTAL_NZ", "ND", "FRACTAL_NZ"):
        for name, address in load_weights(path, device=device, format=format).items():
            assert_same(address.read_bytes(), oracle.image(arrays[name], format))
            address.write_bytes(b"\xff" * address.nbytes)


def test_a_file_that_is_not_in_the_page_cache_loads_the_same(device, path):
    array = oracle.noise((700, 300), "float32")
    safetensors.numpy.save_file({"w": array}, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    address = load_weights(path, device=device, format="FRACTAL_NZ")["w"]
    assert_same(address.read_bytes(), oracle.image(array, "FRACTAL_NZ"))


@pytest.mark.parametrize("count", [10, 1 << 20])
def test_a_file_that_shrinks_after_its_header_was_read_is_an_error(device, path, count):
    safetensors.numpy.save_file({"w": np.ones(count, "float32")}, path)
    with pytest.raises(FileFormatError, match="truncated"):
        load_weights(path, device=device, dtype=lambda *_: os.truncate(path, path.stat().st_size - 8) or "float16")


def test_loaded_tensors_are_independent(device, path):
    safetensors.numpy.save_file({name: np.full(3, 1, "int8") for name in "abc"}, path)
    loaded = load_weights(path, device=device)
    loaded["b"].sync_host_to_device([2, 2, 2])
    loaded["a"].free()
    assert (loaded["b"].read_bytes(), loaded["c"].read_bytes()) == (b"\2\2\2", b"\1\1\1")


def test_overflow_in_a_load_warns_once_and_a_bad_choice_names_its_tensor(device, path):
    safetensors.numpy.save_file({name: np.full(2, 1e9, "float32") for name in "ab"}, path)
    with pytest.warns(devaddr.CastOverflowWarning, match="'a'") as caught:
        assert np.isinf(load_weights(path, device=device, dtype="float16")["b"]).all()
    assert len(caught) == 1
    with pytest.raises(devaddr.FormatError, match=r"'a'.*CHW4"):
        load_weights(path, device=device, format="CHW4")


def test_a_registered_format_opens_in_a_process_that_lacks_it(path):
    devaddr.register_format("SAVED_TILES", TILES)
    save_weights(path, {"x": DeviceAddress.from_host([[1, 2, 3]], format="SAVED_TILES", device="cpu")})
    code = """
        import sys, devaddr
        for _ in range(2):
            x = devaddr.load_weights(sys.argv[1], device="cpu")["x"]
            print(x.format.name, x.device_shape, x.sync_device_to_host())
            devaddr.register_format("SAVED_TILES", "a b -> b a")
    """
    assert oracle.run_python(code, path).splitlines() == ["SAVED_TILES (1, 1, 2, 4) [[1 2 3]]"] * 2


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        (Format("NCHW_VECT_C"), (1, 32, 2, 2)),
        (Format("FRACTAL_Z", groups=2), (4, 8, 2, 2)),
        (Format("NC1HWC0"), (32, 4)),
    ],
    ids=str,
)
def test_a_format_that_the_reader_does_not_know_keeps_its_meaning(path, format, shape):
    values = np.arange(128, dtype="int8").reshape(shape)
    address = DeviceAddress.from_host(values, format=format, device="cpu")
    save_weights(path, {"w": address})
    known = format.name.encode()
    path.write_bytes(path.read_bytes().replace(known, b"X" + known[1:]))
    pickled = pickle.dumps(address).replace(known, b"X" + known[1:])
    for loaded in (load_weights(path, device="cpu")["w"], pickle.loads(pickled)):
        assert loaded.format.name.startswith("X")
        assert_same(np.asarray(loaded), values)


def test_a_file_of_version_1_still_opens(device):
    loaded, values = load_weights(FIXTURE, device=device), np.arange(-6, 6).reshape(4, 3)
    assert np.asarray(loaded.pop("words")).tolist() == ["é", ""]
    assert {name: (a.dtype.name, str(a.format)) for name, a in loaded.items()} == {
        "plain": ("float32", "DefaultFormat"),
        "grouped": ("bfloat16", "FRACTAL_Z(groups=2, c0=2, axes=NC)"),
        "tiles": ("int4", "STORED_TILES"),
    }
    for address in loaded.values():
        assert np.asarray(address).astype(int).tolist() == values.tolist()


def test_a_failed_save_leaves_the_old_file_and_nothing_else(device, path, monkeypatch):
    good, freed = (DeviceAddress.from_host([1, 2], device=device) for _ in "ab")
    freed.free()
    path.write_bytes(b"old")
    for bad in ({"b": freed}, {"b": object()}, {1: good}, {"__metadata__": good}, {"\ud800": good}):
        with pytest.raises(devaddr.Error):
            save_weights(path, {"a": good, **bad})

    def full(descriptor):
        assert path.read_bytes() == b"old"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_weights(path, {"a": good})
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_missing_file_or_folder_is_named(path):
    for call in (lambda: load_weights(path), lambda: save_weights(path / "x", {})):
        with pytest.raises(FileNotFoundError, match=path.name):
            call()


def test_a_file_cut_anywhere_is_refused(path):
    data = FIXTURE.read_bytes()
    for size in [*range(12), *range(12, len(data), 13), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(FileFormatError, match=f"{path.name}.*truncated"):
            load_weights(path, device="cpu")


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def ours(version=1, name="x", **changes):
    record = {"shape": [2], "dtype": "float32", "format": {"name": "ND", "pattern": "... -> ..."}} | changes
    return {"x": entry(), "__metadata__": {"devaddr": json.dumps({"version": version, "tensors": {name: record}})}}


LIES = [
    ({"x": entry(shape=[3])}, "'x'.*12 bytes"),
    ({"x": entry(shape=[-2, -1])}, "shape"),
    ({"x": entry(shape=[2.0])}, "shape"),
    ({"x": entry(shape=[1 << 60], offsets=[0, 1 << 62])}, "truncated"),
    ({"x": entry(shape=[1 << 61], offsets=[0, 1 << 63])}, "overflows"),
    ({"x": entry(shape=[1 << 62, 4], offsets=[0, 0])}, "data_offsets"),
    ({"x": entry(shape=[10**4000] * 2)}, "'x'"),
    ({"x": entry(shape=[1], offsets=[0, 4])}, "trailing"),
    ({"x": entry(shape=[1], offsets=[4, 8])}, "gap"),
    ({"x": entry(offsets=[8, 0])}, "data_offsets"),
    ({"x": entry(dtype="F33")}, "F33"),
    ({"x": entry(), "y": entry()}, "overlaps"),
    ({"x": 3}, "'x'"),
    ({"x": entry(), "__metadata__": {"a": 1}}, "metadata"),
    (b'{"x":%s,"x":%s}' % ((json.dumps(entry()).encode(),) * 2), "duplicate"),
    (b'{"\xff":1}', "JSON"),
    (json.dumps({"x": entry()}).encode("utf-16-le"), "JSON"),
    ({"\ud800": entry()}, "surrogate"),
    ({"x": entry(), "__metadata__": []}, "metadata"),
    ({"x": entry("F4", [15])}, "whole bytes"),
    (b'{"x":' + b"[" * 100_000, "JSON"),
    (b"PK", "not a safetensors file"),
    (ours(version=2), "version 2.*upgrade"),
    (ours(name="y"), "'y'"),
    (ours(shape=[1 << 40]), "metadata says"),
    (ours(dtype="int32"), "metadata says"),
    (ours(dtype="string"), "metadata says"),
    (ours(format={"name": "X", "pattern": "a ->"}), "pattern"),
    (ours(format={"name": "X", "pattern": "a -> a", "rules": {"c0": "4"}}), "bad rules"),
    (ours(format={"name": "X", "pattern": "a -> a", "rules": {"max_channels": 4}}), "bad rules"),
    (ours(format={"name": "X", "pattern": "(a b:4) -> a b"}), "metadata says"),
    (ours(format={"name": "ND", "pattern": "... -> ...", "groups": 2}), "groups"),
]


@pytest.mark.parametrize(("header", "message"), LIES, ids=range(len(LIES)))
def test_a_lying_file_is_refused_with_the_cause(device, path, header, message):
    path.write_bytes(join(header, bytes(8)))
    with pytest.raises(FileFormatError, match=message):
        load_weights(path, device=device)


def test_a_damaged_header_loads_or_is_refused_and_nothing_else(path):
    def damage(node):
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
            damage(node[key])
        else:
            node[key] = rng.choice([None, True, -1, 0, 1, 3, 1.5, 1 << 64, "", "U8", "string", "NHWC", [], [1], {}])

    rng, data, refused = random.Random(0), FIXTURE.read_bytes(), 0
    for attempt in range(900):
        header, body = split(data)
        records = json.loads(header["__metadata__"]["devaddr"])
        if attempt % 3:
            damage(records if attempt % 3 == 1 else header)
            if attempt % 3 == 1:
                header["__metadata__"]["devaddr"] = json.dumps(records)
            path.write_bytes(join(header, body))
        else:
            at = rng.randrange(len(data) - len(body))
            path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        try:
            for address in load_weights(path, device="cpu").values():
                assert address.sync_device_to_host().shape == address.shape
        except FileFormatError:
            refused += 1
    assert refused > 700
