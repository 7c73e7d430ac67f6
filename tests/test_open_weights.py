"""`open_weights`, and the files, indexes and folders that it shares with `load_weights` and the commands."""

import gzip
import io
import json
import os
import pickle
import re
import zipfile

import numpy as np
import oracle
import pytest
from oracle import assert_same
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import MIB, PATIENCE, assert_holds, has_pointers, ramp, run_script, settled, whereabouts

import devaddr
from devaddr import FileFormatError, cli, load_weights, open_weights

W = np.random.default_rng(0).standard_normal((96, 130), np.float32)
A, B = {"a": np.float32([1])}, {"b": np.float32([2])}


@pytest.fixture
def path(device, tmp_path):
    assert settled(device).allocated == 0, "an earlier test left an address behind"
    save_file(
        {"w": W, "steps": np.array(7), "none": np.zeros((0, 2), "f2")}, path := tmp_path / "m.safetensors", {"by": "x"}
    )
    yield path
    device.set_memory_limit()


@pytest.fixture(params=["cached", "on disk"])
def reads(request, monkeypatch):
    """The size of each read of a file. On disk, the kernel says that nothing is in the page cache."""
    sizes, preadv = [], os.preadv

    def counted(descriptor, buffers, offset, flags=0):
        if flags and request.param == "on disk":
            raise BlockingIOError
        sizes.append(preadv(descriptor, buffers, offset, flags))
        return sizes[-1]

    monkeypatch.setattr(os, "preadv", counted)
    return sizes


def folder_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (folder / name).write_bytes(content)
        elif name.endswith(".json"):
            (folder / name).write_text(json.dumps({"weight_map": content}))
        else:
            save_file(content, folder / name, {"format": "pt", name: "yes"})
    return folder


def values(addresses):
    return {name: np.asarray(address).item() for name, address in addresses.items()}


def converted(folder):
    output = folder.parent / "converted.safetensors"
    assert cli.main(["convert", str(folder), str(output)]) == 0
    return load_file(output)


def test_opening_reads_only_the_header(device, path, reads):
    weights = open_weights(path, device=device)
    assert (set(weights), weights.metadata, reads) == ({"w", "steps", "none"}, {"by": "x"}, [])
    w = weights["w"]
    assert (w.shape, w.dtype, w.name, w.device, w.location) == (W.shape, W.dtype, "w", device, "file")
    assert_holds(w, W), assert_holds(weights["steps"], 7), assert_holds(weights["none"], np.zeros((0, 2)))
    assert (w.location, device.memory_stats().allocated) == ("file", 0)
    whereabouts(w)
    assert weights["w"].location == "device"
    assert_holds(w, W)
    with pytest.raises(TypeError):
        weights["w"] = w


@pytest.mark.parametrize("index", [np.s_[32:64], np.s_[:, 43:86], np.s_[::-3, 5::7], np.s_[5], np.s_[...]], ids=str)
def test_a_slice_is_converted_on_the_way(any_device, path, reads, index):
    part = open_weights(path, device=any_device)["w"][index]
    assert_same(np.asarray(part), W[index]), assert_same(np.asarray(part.copy()), W[index])
    assert_same(
        part.to(dtype="float64", format="FRACTAL_NZ").read_bytes(), oracle.image(W[index].astype("f8"), "FRACTAL_NZ")
    )


@pytest.mark.parametrize("index", [np.s_[256:272], np.s_[:, 1000:1250]], ids=["rows", "columns"])
def test_a_slice_of_a_tensor_that_would_not_fit_reads_only_its_own_bytes(device, tmp_path, reads, index):
    whole = ramp((300, 16000))
    save_file({"w": whole}, tmp_path / "m.safetensors")
    device.set_memory_limit(MIB, 0)
    try:
        part = open_weights(tmp_path / "m.safetensors", device=device)["w"][index].to(dtype="float16")
        assert sum(reads) <= whole[index].nbytes + 1 and device.memory_stats().peak < whole[index].nbytes
        assert_holds(part, whole[index])
    finally:
        device.set_memory_limit()


def test_a_tensor_of_several_mapped_windows_is_read_in_any_direction(tmp_path):
    whole = np.arange(4200 * 1030, dtype="float32").reshape(4200, 1030)
    save_file({"w": whole}, tmp_path / "m.safetensors")
    w = open_weights(tmp_path / "m.safetensors", device="cpu")["w"]
    assert_same(w[::-1, 3:20].to(format="FRACTAL_NZ").read_bytes(), oracle.image(whole[::-1, 3:20], "FRACTAL_NZ"))
    assert_holds(w[:, :1].broadcast_to((4200, 3)), np.broadcast_to(whole[:, :1], (4200, 3)))
    pages = devaddr.DeviceAddress((2, 1030), "float64", device="cpu")
    pages.index_copy(w, src_index=[4199, 0]).wait(PATIENCE)
    assert_holds(pages, whole[[4199, 0]])


def test_a_write_never_reaches_the_file(device, path):
    original, weights = path.read_bytes(), open_weights(path, device=device)
    weights["w"][3, 5:9] = 1.5
    weights["steps"].prefetch()
    weights["steps"].sync_host_to_device(8)
    device.set_memory_limit(0, 0)
    expected = W.copy()
    expected[3, 5:9] = 1.5
    assert_holds(weights["w"], expected), assert_holds(weights["steps"], 8)
    assert path.read_bytes() == original


def test_an_unchanged_weight_goes_back_to_the_file_with_no_write(device, path, written):
    w = open_weights(path, device=device)["w"]
    for fetch in (w.prefetch, w.__dlpack__ if has_pointers(device) else w.prefetch):
        fetch()
        device.set_memory_limit(0), device.set_memory_limit()
        assert (w.location, written) == ("file", [])
    assert_holds(w, W)


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
def test_a_file_that_changed_in_place_is_never_read(device, path, reads, change):
    weights = open_weights(path, device=device)
    weights["steps"].prefetch().wait(PATIENCE)
    w = weights["w"]
    path.write_bytes(bytes(path.stat().st_size if change == "overwritten" else 100))
    for read in (
        w.sync_device_to_host,
        w[:, 3:9].copy,
        w.prefetch().wait,
        lambda: w.to(dtype="f8"),
        lambda: w[0].fill(1).wait(),
    ):
        with pytest.raises(FileFormatError, match=r"m\.safetensors.*(changed|truncated)"):
            read()
    device.set_memory_limit(0, 0)
    assert_holds(weights["steps"], 7)


def test_opened_weights_outlive_the_name_of_their_file(device, path):
    weights = open_weights(path, device=device)
    devaddr.save_weights(path, {"w": weights["w"][:2]})
    path.unlink()
    assert_holds(weights["w"], W)
    assert_holds(pickle.loads(pickle.dumps(weights["w"])), W)


def test_more_shards_than_descriptors_open_and_load(tmp_path):
    shards = {f"t{n}": f"s{n}.safetensors" for n in range(80)}
    files = {shard: {name: np.float32([n])} for n, (name, shard) in enumerate(shards.items())}
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        for read in devaddr.open_weights, devaddr.load_weights:
            weights = read({str(folder_of(tmp_path, files | {"model.safetensors.index.json": shards}))!r})
            device.set_memory_limit(0, 0), device.set_memory_limit()
            print(sum(np.asarray(each).item() for each in weights.values()))
    """
    done = run_script(script, "cpu")
    assert (done.stdout, done.stderr) == ("3160.0\n" * 2, "")


def test_names_choose_what_is_loaded(device, path, reads):
    for names in ("st*", ["steps", "absent"], re.compile("^s")):
        assert values(load_weights(path, device=device, names=names)) == {"steps": 7}
    assert sum(reads) < W.nbytes
    with pytest.raises(devaddr.ArgumentError, match="glob"):
        load_weights(path, names=3)


INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
STALE = {"a": np.float32([9]), "b": np.float32([9]), "c": np.float32([9])}
FOLDERS = {
    "one file": {"weights.safetensors": A | B, "._weights.safetensors": b"\0\5\x16\7"},
    "shards with no index": {FIRST: A, SECOND: B},
    "a patch": {FIRST: STALE | A, "patch.safetensors": B, INDEX: {"a": FIRST, "b": "patch.safetensors"}},
    "another copy": {FIRST: A, SECOND: B, "consolidated.safetensors": STALE, INDEX: {"a": FIRST, "b": SECOND}},
    "shards below": {"parts/0.safetensors": A | B, INDEX: dict.fromkeys("ab", "parts/0.safetensors")},
    "an index of pickles too": {"model.safetensors": A | B, "pytorch_model.bin.index.json": {"a": "x.bin"}},
    "an index from Notepad": {
        FIRST: A | B,
        INDEX: json.dumps({"weight_map": {"a": FIRST, "b": FIRST}}, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    },
    "another program's index": {"model.safetensors": A | B, "search.index.json": b'{"x": 1}'},
    "a trainer's": {
        "config.json": b"{}",
        "model.safetensors": A | B,
        "optimizer.safetensors": STALE,
        "model.state.safetensors": {"c": STALE["c"]},
        "training_args.bin": b"PK\3\4",
        "checkpoint-10/model.safetensors": STALE,
    },
}


@pytest.mark.parametrize("kind", FOLDERS)
@pytest.mark.parametrize("read", [open_weights, load_weights, converted])
def test_every_reader_finds_the_same_tensors_in_a_folder(tmp_path, kind, read):
    assert values(read(folder_of(tmp_path / "model", FOLDERS[kind]))) == {"a": 1, "b": 2}


BAD_FOLDERS = [
    ({"model.safetensors": A, "model.fp16.safetensors": A}, "model.fp16.safetensors and model.safetensors both hold"),
    ({"config.json": b"{}", "model.safetensors": A, "model.fp16.safetensors": A}, "ambiguous"),
    ({FIRST: A, INDEX: {"a": FIRST}, "model.safetensors.index.fp16.json": {"a": FIRST}}, "several indexes.*fp16"),
    ({FIRST: A}, f"incomplete: it lacks {SECOND}"),
    ({"model-00001-of-000002.safetensors": A}, "incomplete: it lacks model-00002-of-000002"),
    ({"model-0-of-3.safetensors": A}, "incomplete: it lacks model-1-of-3.safetensors, model-2-of-3"),
    ({INDEX: {"a": FIRST, "b": SECOND}}, f"incomplete: it lacks {FIRST}, {SECOND}"),
]


@pytest.mark.parametrize(("files", "message"), BAD_FOLDERS, ids=range(len(BAD_FOLDERS)))
def test_an_ambiguous_or_incomplete_folder_is_an_error_that_names_the_files(tmp_path, capsys, files, message):
    folder = folder_of(tmp_path / "model", files)
    for read in (open_weights, load_weights):
        with pytest.raises(FileFormatError, match=message):
            read(folder)
    for command in (["convert", folder, tmp_path / "out.safetensors"], ["inspect", folder], ["diff", folder, folder]):
        assert cli.main(list(map(str, command))) == 2 and re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out.safetensors").exists()


def test_the_checkpoints_of_two_folders_are_told_apart_by_their_folders(tmp_path):
    folder = folder_of(tmp_path / "pipeline", {"first/m.safetensors": A | B, "second/m.safetensors": {"a": B["b"]}})
    assert values(converted(folder)) == {"first/a": 1, "first/b": 2, "second/a": 2}
    with pytest.raises(FileFormatError, match="no safetensors file and no index, only first, second"):
        open_weights(folder)


def test_a_diff_sees_the_subfolders_of_a_model_and_says_what_an_index_leaves_out(tmp_path, capsys):
    model = {"config.json": b"{}", "model.safetensors": A}
    one, other = (
        folder_of(tmp_path / name, model | {"2_Dense/m.safetensors": {"b": x["a"]}})
        for name, x in (("r", A), ("s", STALE))
    )
    assert cli.main(["diff", str(one), str(other)]) == 1
    assert values(converted(one)) == {"a": 1} and "model: 2_Dense/m.safetensors" in capsys.readouterr().err
    folder_of(one, {INDEX: {"a": "model.safetensors"}})
    assert cli.main(["inspect", str(one)]) == 0 and "model: 2_Dense/m.safetensors" in capsys.readouterr().out


def test_the_metadata_of_all_shards_survives_each_conversion(tmp_path):
    folder, expected = (
        folder_of(tmp_path / "model", {FIRST: A, SECOND: B}),
        {"format": "pt", FIRST: "yes", SECOND: "yes"},
    )
    devaddr.save_weights(tmp_path / "saved.safetensors", open_weights(folder))
    devaddr.save_weights(tmp_path / "cast.safetensors", load_weights(folder, dtype="float16"))
    for source, output in (("model", "merged.safetensors"), ("model", "run/"), ("run", "back.safetensors")):
        assert cli.main(["convert", f"{tmp_path}/{source}", f"{tmp_path}/{output}"]) == 0
    for name in ("saved", "cast", "merged", "back"):
        metadata = safe_open(tmp_path / f"{name}.safetensors", "np").metadata()
        assert metadata.pop("devaddr") and metadata == expected


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(member, "x")
    return data.getvalue()


KINDS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "GGUF": b"GGUF\3\0\0\0" + bytes(32),
    "HDF5": b"\x89HDF\r\n\x1a\n" + bytes(32),
    "web page": b"\n<!DOCTYPE html><html>Not found</html>",
    "gzip": gzip.compress(bytes(100)),
    "npz archive": zipped("x.npy"),
    "pickle": pickle.dumps({"w": [1.0] * 9}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_is_named_for_what_it_is(tmp_path, capsys, kind):
    folder_of(tmp_path, dict.fromkeys(["m.safetensors", "m.npy", "m.index.json", "only/m.bin"], KINDS[kind]))
    for read, name in (
        (open_weights, "m.safetensors"),
        (load_weights, "m.index.json"),
        (load_weights, "only"),
        (devaddr.load_dump, "m.npy"),
    ):
        with pytest.raises(FileFormatError, match=f"{name}.*{kind}"):
            read(tmp_path / name)
    assert cli.main(["inspect", str(tmp_path / "only/m.bin")]) == 2 and kind in capsys.readouterr().err


@pytest.mark.parametrize("call", ["pread", "preadv", "fstat"])
def test_an_error_in_a_read_names_the_file(path, monkeypatch, call):
    np.save(path.with_name("m.npy"), W)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, lambda *_: os.close(-1))
        for read, name in ((load_weights, "m.safetensors"), (devaddr.load_dump, "m.npy")):
            with pytest.raises(OSError, match=name):
                read(path.with_name(name), device="cpu")


def test_a_npy_header_is_read_as_numpy_reads_it(tmp_path):
    header = b"{'descr': u'<f8', 'fortran_order': False, 'shape': (2L,), }".ljust(69) + b"\n"
    (tmp_path / "old.npy").write_bytes(b"\x93NUMPY\1\0F\0" + header + np.ones(2).tobytes())
    assert_holds(devaddr.load_dump(tmp_path / "old.npy", device="cpu"), [1, 1])


def test_metadata_with_the_keys_of_a_run_survives_one(tmp_path):
    metadata = {"format": "pt", "name": "my model", "step": "700"}
    devaddr.save_weights(source := tmp_path / "m.safetensors", {"a": np.ones(1), "b": np.ones(1)}, metadata=metadata)
    assert cli.main(["convert", str(source), f"{tmp_path}/run/"]) == 0
    assert cli.main(["convert", f"{tmp_path}/run", str(back := tmp_path / "back.safetensors")]) == 0
    assert (list(open_weights(back)), open_weights(back).metadata) == (["a", "b"], metadata)


def test_shards_with_no_index_are_the_model_beside_a_config(tmp_path):
    for name, key in ("model-1-of-2", "a"), ("model-2-of-2", "b"), ("optimizer", "momentum"):
        devaddr.save_weights(tmp_path / f"{name}.safetensors", {key: np.ones(1)})
    (tmp_path / "config.json").write_text("{}")
    assert cli.main(["convert", str(tmp_path), str(merged := tmp_path / ".merged.safetensors")]) == 0
    assert list(open_weights(tmp_path)) == list(open_weights(merged)) == ["a", "b"]
