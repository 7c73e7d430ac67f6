"""`save_weights` for other readers: arrays, metadata and shards; and saves that are killed, fail or meet links."""

import copy
import errno
import fcntl
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import oracle
import pytest
from oracle import assert_same
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import background, ramp, run_script

import devaddr
from devaddr import DeviceAddress, cli, load_weights, open_weights, save_weights

INDEX = "model.safetensors.index.json"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def names_in(folder):
    return sorted(os.listdir(folder))


def as_others_read(folder):
    """By the index if there is one."""
    if not (folder / INDEX).exists():
        return load_file(folder / "model.safetensors")
    shards = json.loads((folder / INDEX).read_text())["weight_map"]
    return {name: load_file(folder / shard)[name] for name, shard in shards.items()}


def generation(number, count=3):
    return {f"w{n}": np.full(25, number, "float32") for n in range(count)}


def test_host_arrays_are_saved_in_logical_order(path):
    values = ramp((3, 4))
    arrays = {
        "c": values,
        "fortran": np.asfortranarray(values),
        "gaps": values[::-1, ::2],
        "swapped": values.astype(">f4"),
    }
    save_weights(path, arrays | {"list": [1, 2], "scalar": np.int8(3), "words": np.array(["é", ""])})
    theirs = load_file(path)
    for name, array in arrays.items():
        assert_same(theirs[name], array.astype("float32", order="C"))
    assert (theirs["list"].tolist(), theirs["scalar"].tolist()) == ([1, 2], 3)
    assert np.asarray(load_weights(path, device="cpu")["words"]).tolist() == ["é", ""]


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0)], ids=["channels last", "reversed"])
def test_a_layout_that_the_user_never_chose_is_saved_in_logical_order(device, path, order):
    values = ramp((2, 3, 3, 3))
    permuted = np.ascontiguousarray(values.transpose(order)).transpose(np.argsort(order))
    imported = DeviceAddress.from_dlpack(permuted)
    assert not imported.is_contiguous and pickle.loads(pickle.dumps(imported.format)) == imported.format
    heirs = [
        imported,
        imported.to(device, dtype="float64"),
        copy.deepcopy(imported),
        pickle.loads(pickle.dumps(imported)),
    ]
    heirs += devaddr.batch_to_device([imported], device).wait()
    chosen = DeviceAddress.from_host(values, format="NHWC", device=device)
    save_weights(path, {"chosen": chosen, **{str(n): heir for n, heir in enumerate(heirs)}})
    theirs = load_file(path)
    assert_same(theirs.pop("chosen"), oracle.pack(values, "NHWC"))
    assert [array.tolist() for array in theirs.values()] == [values.tolist()] * len(heirs)


def test_metadata_is_saved_and_names_a_framework(path):
    for given, expected in ((None, {"format": "pt"}), ({"format": "np", "é": ""}, {"format": "np", "é": ""})):
        save_weights(path, generation(0), metadata=given)
        assert open_weights(path).metadata == expected
        assert safe_open(path, "np").metadata() == expected | {"devaddr": '{"version":1,"tensors":{}}'}
    for bad in ({"step": 1}, {1: "a"}, ["a"]):
        with pytest.raises(devaddr.ArgumentError, match="metadata"):
            save_weights(path, generation(0), metadata=bad)


def test_a_plain_tensor_may_be_cast_dropped_or_renamed_by_a_tool_that_copies_the_metadata(path):
    record = {"shape": [2], "dtype": "float32", "format": {"name": "DefaultFormat", "pattern": "... -> ..."}}
    as_released = {"devaddr": json.dumps({"version": 1, "tensors": {"w": record, "b": record}})}
    save_weights(path, {"w": np.float32([1, 2]), "b": np.float32([1, 2])})
    for metadata in (as_released, safe_open(path, "np").metadata()):
        save_file({"w": np.float16([[1, 2, 3]]), "bias": np.float32([4])}, path, metadata)
        loaded = load_weights(path, device="cpu")
        assert {name: np.asarray(each).tolist() for name, each in loaded.items()} == {"w": [[1, 2, 3]], "bias": [4]}


def test_shards_are_named_and_listed_as_hugging_face_does(device, path):
    arrays = {"a": ramp(10), "b": ramp(15), "large": ramp(99), "c": ramp(1)}
    save_weights(
        path,
        {name: DeviceAddress.from_host(x, device=device) for name, x in arrays.items()},
        max_shard_bytes=100,
        metadata={"k": "v"},
    )
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    index = json.loads((path.parent / INDEX).read_text())
    assert names_in(path.parent) == [*shards, INDEX] and index["metadata"]["total_size"] == 500
    assert index["weight_map"] == {"a": shards[0], "b": shards[0], "large": shards[1], "c": shards[2]}
    for read in (as_others_read(path.parent), *map(open_weights, (path, path.parent, path.parent / INDEX))):
        assert {name: np.asarray(each).tolist() for name, each in read.items()} == {
            k: x.tolist() for k, x in arrays.items()
        }
    assert {safe_open(path.parent / shard, "np").metadata()["k"] for shard in shards} == {"v"}
    for bad in (0, "5GB", True):
        with pytest.raises(devaddr.ArgumentError, match="max_shard_bytes"):
            save_weights(path, arrays, max_shard_bytes=bad)


def test_a_save_replaces_the_whole_of_the_last_one(tmp_path):
    folder = tmp_path / "new"
    for number, (most, files) in enumerate([(None, 1), (100, 4), (100, 4), (200, 3), (None, 1)]):
        save_weights(f"{folder}/", generation(number), max_shard_bytes=most)
        assert len(names_in(folder)) == files
        assert {np.asarray(each)[0] for each in open_weights(folder, device="cpu").values()} == {number}


def test_a_checkpoint_is_saved_back_by_any_of_its_names_and_keeps_its_permissions(tmp_path):
    save_weights(folder := tmp_path / "new", generation(0, 1), max_shard_bytes=100)
    (shard := folder / "model-00001-of-00001.safetensors").chmod(0o600)
    save_weights(folder / INDEX, generation(1, 1))
    assert (as_others_read(folder)["w0"][0], shard.stat().st_mode & 0o777) == (1, 0o600)
    save_file(generation(2, 1), source := tmp_path / "source.safetensors")
    assert cli.main(["convert", str(source), str(folder / "model.safetensors")]) == 0
    assert (as_others_read(folder)["w0"][0], names_in(folder)) == (2, ["model.safetensors"])


def test_concurrent_saves_and_reads_see_whole_checkpoints(tmp_path, monkeypatch):
    def save(number):
        for _ in range(15):
            save_weights(tmp_path, generation(number, 6), max_shard_bytes=100)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    save_weights(tmp_path, generation(0, 6), max_shard_bytes=100)
    writers, seen = [background(save, number) for number in (1, 2)], []
    while not seen or not all(writer.done() for writer in writers):
        seen.append({np.asarray(each)[0] for each in load_weights(tmp_path, device="cpu").values()})
    assert [writer.result() for writer in writers] == [None, None] and set(map(len, seen)) == {1}
    assert len(names_in(tmp_path)) == 7


def test_a_save_survives_another_that_runs_as_it_makes_its_temporary_folder(tmp_path, monkeypatch):
    def mkdir_then_save(name, *args, mkdir=os.mkdir):
        mkdir(name, *args)
        monkeypatch.undo()
        save_weights(tmp_path, generation(1), max_shard_bytes=100)

    monkeypatch.setattr(os, "mkdir", mkdir_then_save)
    save_weights(tmp_path, generation(2), max_shard_bytes=100)
    assert {each[0] for each in as_others_read(tmp_path).values()} == {2}
    assert len(names_in(tmp_path)) == 4


def test_a_save_keeps_the_shards_of_another_that_fails_just_after_listing_them(tmp_path, monkeypatch):
    writing, go_on = threading.Event(), threading.Event()

    def fsync(descriptor):
        if threading.current_thread() is threading.main_thread():
            raise OSError(errno.ENOSPC, "the second save fails")
        writing.set()
        go_on.wait()

    def replace(source, target, replace=os.replace):
        if Path(target).parent == tmp_path and Path(target).suffix == ".safetensors":
            raise OSError(errno.EIO, "the first save fails")
        replace(source, target)

    def flock(descriptor, how, flock=fcntl.flock):
        if how & fcntl.LOCK_NB and threading.current_thread() is threading.main_thread():
            go_on.set()
            first.exception()
        flock(descriptor, how)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(fcntl, "flock", flock)
    first = background(save_weights, tmp_path, generation(1), max_shard_bytes=100)
    writing.wait()
    with pytest.raises(OSError, match="the second save fails"):
        save_weights(tmp_path, generation(2), max_shard_bytes=100)
    assert "the first save fails" in str(first.exception())
    assert [np.asarray(each)[0] for each in load_weights(tmp_path, device="cpu").values()] == [1, 1, 1]


def test_the_shards_of_another_writer_are_kept_and_the_user_is_told(path):
    save_file(generation(0), path.with_name("model-00001-of-00001.safetensors"))
    path.with_name(INDEX).write_text(json.dumps({"weight_map": {"w0": "model-00001-of-00001.safetensors"}}))
    with pytest.warns(RuntimeWarning, match="still lists other files"):
        save_weights(path, generation(1))
    assert len(names_in(path.parent)) == 3


@pytest.mark.parametrize(("old", "most"), [(None, None), (100, 100), (100, None), (None, 100)])
def test_a_killed_save_leaves_one_whole_checkpoint_and_the_next_leaves_no_litter(tmp_path, old, most):
    script = f"""
        import itertools, os, shutil

        def save(folder, number):
            tensors = {{f"w{{n}}": np.full(25, number, "float32") for n in range(3)}}
            devaddr.save_weights(folder + "/", tensors, max_shard_bytes={most} if number else {old})

        os.fsync = lambda descriptor: None
        for step in itertools.count():
            save(folder := f"{tmp_path}/{{step}}", 0)
            if not (child := os.fork()):
                left = itertools.count(step, -1)
                for name in "pwrite", "replace", "link", "unlink":
                    setattr(os, name, lambda *a, f=getattr(os, name), **k: f(*a, **k) if next(left) else os._exit(9))
                save(folder, 1)
                os._exit(0)
            if not os.waitpid(child, 0)[1]:
                break
            shutil.copytree(folder, folder + "-killed")
            save(folder, 2)
    """
    done = run_script(script, "cpu")
    assert done.returncode == 0, done.stderr
    survivors = [{array[0] for array in as_others_read(folder).values()} for folder in tmp_path.glob("*-killed")]
    assert len(survivors) > 3 and all(found in ({0}, {1}) for found in survivors) and {0} in survivors
    ours = [load_weights(folder, device="cpu").values() for folder in tmp_path.glob("*-killed")]
    assert [{np.asarray(each)[0] for each in addresses} for addresses in ours] == survivors
    assert {len(names_in(folder)) for folder in tmp_path.glob("*[0-9]")} == {4 if most else 1}


def test_a_save_within_a_save_to_the_same_path_leaves_the_outer_one_alone(path, monkeypatch):
    fsync = os.fsync

    def save_again(descriptor):
        monkeypatch.setattr(os, "fsync", fsync)
        save_weights(path, generation(1))

    monkeypatch.setattr(os, "fsync", save_again)
    save_weights(path, generation(2))
    assert (load_file(path)["w0"][0], names_in(path.parent)) == (2, [path.name])


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
@pytest.mark.parametrize(("most", "file"), [(None, "model.safetensors"), (100, "model-00001-of-00003.safetensors")])
def test_a_failed_write_names_its_file_and_keeps_the_old_checkpoint(path, monkeypatch, call, most, file):
    save_weights(path, generation(0), max_shard_bytes=most)
    before = names_in(path.parent)
    monkeypatch.setattr(os, call, lambda *_: os.close(-1))
    with pytest.raises(OSError) as caught:
        save_weights(path, generation(1), max_shard_bytes=most)
    assert (caught.value.filename, names_in(path.parent)) == (str(path.with_name(file)), before)
    assert as_others_read(path.parent)["w2"][0] == 0


@pytest.mark.parametrize("most", [100, 200])
def test_a_sharded_save_into_a_folder_of_links_leaves_the_linked_checkpoint_whole(tmp_path, most):
    save_weights(store := tmp_path / "store", generation(0), max_shard_bytes=100)
    (work := tmp_path / "work").mkdir()
    for file in store.iterdir():
        (work / file.name).symlink_to(file)
    save_weights(work, generation(1), max_shard_bytes=most)
    assert [as_others_read(folder)["w2"][0] for folder in (store, work)] == [0, 1]


def test_a_blob_of_the_hugging_face_cache_is_never_overwritten_and_other_links_are_followed(tmp_path):
    for folder in ("blobs", "snapshots/r1"):
        (tmp_path / folder).mkdir(parents=True)
    blob, plain = tmp_path / "blobs" / ("ab" * 32), tmp_path / "plain.safetensors"
    save_file(generation(0), blob), shutil.copy(blob, plain)
    cached, mine, ordinary = (tmp_path / name for name in ("snapshots/r1/model.safetensors", "mine", "ordinary"))
    cached.symlink_to(Path("../../blobs", blob.name)), mine.symlink_to(cached), ordinary.symlink_to(plain)
    save_weights(mine, generation(1))
    assert cached.is_symlink()
    save_weights(cached, generation(2)), save_weights(ordinary, generation(3))
    assert [load_file(each)["w0"][0] for each in (blob, mine, cached, plain)] == [0, 1, 2, 3] and ordinary.is_symlink()
