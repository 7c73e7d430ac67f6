import importlib.util
import json
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import need_kernels

import devaddr
from devaddr import DeviceAddress, Format, cli, dtypes, engine
from devaddr.cli.bench import onednn, quantizers, scaled
from devaddr.cli.bench.measure import Options
from devaddr.files import npy
from devaddr.layout.layout import device_layout

X = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)
X_5HD = np.pad(X, [(0, 0), (0, 13), (0, 0), (0, 0)]).transpose(0, 2, 3, 1)[:, None].astype(np.float16)
MODEL = {"conv.weight": X, "conv.bias": np.ones(2, np.float32), "steps": np.array(70000)}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    save_file(MODEL, "model.safetensors", metadata={"license": "MIT"})
    threads = engine.num_threads()
    yield
    devaddr.set_num_threads(threads)


@pytest.fixture
def run(capsys):
    def run(line):
        status = cli.main(shlex.split(line))
        out, run.stderr = capsys.readouterr()
        assert status == 0, run.stderr
        return json.loads(out) if "--json" in line else out

    return run


@pytest.fixture
def refusal(capsys):
    """The message of a command that must fail with one line, and change no file."""

    def refusal(line):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        assert cli.main(shlex.split(line)) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert {path: path.read_bytes() for path in Path().iterdir()} == before
        return message

    return refusal


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


def test_the_module_runs_and_stops_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "devaddr", "formats"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_no_command_prints_the_help(run):
    assert set(cli.COMMANDS) <= set(run("").split())


def test_info_lists_devices_and_says_what_is_unusable(run, monkeypatch):
    monkeypatch.setenv("DEVADDR_DEVICE", "cuda:99")
    facts = run("info --json")
    assert list(facts["devices"]) == devaddr.devices()
    assert ("cuda" in facts["unusable"]) != ("cuda:0" in facts["devices"])
    assert "cuda:99" in facts["unusable"]["DEVADDR_DEVICE"]
    text = run("info")
    assert all(part in text for part in (facts["simd"], *facts["unusable"].values()))


def test_demo(run, device):
    assert "(2, 1, 224, 224, 16)" in run(f"demo --device {device}")


def test_formats_lists_those_that_fit(run):
    assert [row["name"] for row in run("formats --json")["formats"]] == devaddr.formats()
    names = run("formats --shape 1x8x2x2").split()
    assert "NC1HWC0" in names and "FRACTAL_Z_C04" not in names


@pytest.mark.parametrize("shape", ["1,3,7,7", "1x3x7x7", "(1, 3, 7, 7)", "[1 3 7 7]"])
def test_shapes_and_formats_are_read_as_people_type_them(run, shape):
    (row,) = run(f"formats 'nc1hwc0(c0=4)' --shape '{shape}' --json")["formats"]
    assert (row["device_shape"], row["nbytes"], row["padding"]) == ([1, 1, 7, 7, 4], 392, 0.25)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("frobnicate", "invalid choice"),
        ("formats NC1HW0", "did you mean 'NC1HWC0'"),
        ("formats 'NHWC(block=2)'", "not an option"),
        ("formats --shape 1,-3", "not a shape"),
        ("formats NHWC --shape 1,2,3,4,5", "rank 5"),
        ("demo --device tpu", "unknown device"),
        ("bench turbo", "unknown suite"),
        ("bench --case nothing", "no case matches"),
        ("bench cuda --device cpu", "the suite cuda cannot run"),
        ("bench weights --weights missing.safetensors", "is not a file"),
        ("bench weights --weights x.npy", "x.npy"),
        ("bench --chart ratios.png", "must end in .svg"),
        ("bench --chart nowhere/ratios.svg", "can be written"),
        ("bench --threads 0", "number of threads"),
        ("convert missing.npy y.npy", "missing.npy: No such file"),
        ("convert 'a\nb\x1b' y.npy", r"a\nb\x1b: No such file"),
        ("convert /dev/null y.npy", "not a regular file"),
        ("convert x.npy nowhere/y.npy", "nowhere/y.npy"),
        ("convert x.npy y.bin", "must end in"),
        ("convert x.npy y.npy --dtype flaot16", "did you mean"),
        ("convert x.npy y.npy --dtype string", "do not convert"),
        ("convert x.npy y.npy --from-format NC1HWC0", "needs --shape"),
        ("convert x.npy y.npy --from-format NHWC --shape 2,3,4,5", "has (2, 4, 5, 3)"),
        ("convert x.npy y.npy --from-dtype bf16", "cannot be bfloat16"),
        ("convert model.safetensors y.npy", "--only"),
        ("convert model.safetensors y.safetensors --format fc=NHWC", "'fc' selects none"),
        ("convert model.safetensors y.safetensors --format nChw8c", "tensor '"),
        ("convert model.safetensors y.safetensors --shape 3", "are for .npy"),
        ("convert model.safetensors model.safetensors --dtype steps=int16 --overflow raise", "70000"),
    ],
)
def test_a_mistake_is_one_line(refusal, line, cause):
    assert cause in refusal(line)


def test_an_array_converts_back_with_no_flags(run):
    assert "float16 (2, 3, 4, 5) in NC1HWC0" in run("convert x.npy packed.npy --format NC1HWC0 --dtype fp16")
    assert run.stderr == ""  # no progress bar in a pipe
    assert_same(np.load("packed.npy"), X_5HD)
    run("convert packed.npy packed.npy")
    assert_same(np.load("packed.npy"), X.astype(np.float16))


def test_a_checkpoint_converts_by_rule_and_back(run):
    run("convert model.safetensors packed.safetensors --dtype fp16 --dtype '*.bias=fp64' --format 4d=NC1HWC0")
    assert_same(load_file("packed.safetensors")["conv.weight"], X_5HD)
    assert devaddr.load_weights("packed.safetensors", device="cpu")["conv.weight"].shape == X.shape
    run("convert packed.safetensors back.safetensors")
    back = load_file("back.safetensors")
    for name, dtype in {"conv.weight": "float16", "conv.bias": "float64", "steps": "int64"}.items():
        assert_same(back[name], MODEL[name].astype(dtype))


def test_layout_and_metadata_cross_between_the_kinds_of_file(run):
    run("convert model.safetensors w.npy --only conv.weight --format 'conv.*=FRACTAL_Z(groups=2)'")
    run("convert w.npy w.safetensors")
    with safe_open("w.safetensors", "numpy") as file:
        assert file.metadata()["license"] == "MIT"
        assert_same(file.get_tensor("w"), X)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float4_e2m1fn", "int4"])
def test_numpy_opens_the_types_that_it_lacks(run, dtype):
    run(f"convert x.npy packed.npy --dtype {dtype} --format FRACTAL_NZ")
    assert np.load("packed.npy").tobytes() == DeviceAddress.from_host(X, dtype, "FRACTAL_NZ", device="cpu").read_bytes()
    run("convert packed.npy back.npy --dtype float32")
    assert_same(np.load("back.npy"), X.astype(getattr(ml_dtypes, dtype)).astype(np.float32))


def test_a_file_of_logical_values_keeps_its_device_dtype(run):
    values = X.astype(ml_dtypes.bfloat16).astype(np.float32)
    layout = device_layout(X.shape, dtypes.resolve("bfloat16"), Format("NC1HWC0"))
    header, entry, trailer = npy.frame(layout, layout.nbytes, {}, raw=False)
    assert (entry.offset, entry.nbytes) == (len(header), values.nbytes)
    Path("wide.npy").write_bytes(header + values.tobytes() + trailer)
    assert_same(np.load("wide.npy"), values)
    run("convert wide.npy y.npy")
    assert_same(np.load("y.npy")["bfloat16"].view("bfloat16").astype(np.float32), values)


def test_strings_pass_through(run):
    devaddr.save_weights("words.safetensors", {"words": DeviceAddress.from_host(["né", ""], device="cpu")})
    run("convert words.safetensors words.npy --dtype fp16 --format NHWC")
    run("convert words.npy back.safetensors")
    assert np.asarray(devaddr.load_weights("back.safetensors", device="cpu")["words"]).tolist() == ["né", ""]


@pytest.mark.parametrize("descr", ["f4", "float32", "<f", ">d", "|?", "B"])
def test_a_header_may_spell_its_dtype_in_any_of_numpys_ways(run, descr):
    with open("other.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": (2,)})
        file.write(np.array([0, 1], descr).tobytes())
    run("convert other.npy y.npy")
    assert np.load("y.npy").tolist() == [0, 1] and np.load("y.npy").dtype.name == np.dtype(descr).name


@pytest.mark.parametrize(
    "array",
    [np.asfortranarray(X), X.astype(">f8"), np.asfortranarray(X, ">i2"), X > 0, np.array(3), np.zeros((0, 2))],
    ids=["fortran", "big-endian", "both", "bool", "scalar", "empty"],
)
@pytest.mark.parametrize("version", [(1, 0), (3, 0)])
def test_numpys_own_files_are_read(run, array, version):
    with open("a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    run("convert a.npy b.npy --dtype float32")
    assert_same(np.load("b.npy"), array.astype(np.float32))


def test_foreign_files_can_be_described(run, refusal):
    np.save("packed.npy", X_5HD.view(np.uint16))
    run("convert packed.npy y.npy --from-format NC1HWC0 --from-dtype fp16 --shape 2x3x4x5")
    assert_same(np.load("y.npy"), X.astype(np.float16))
    assert "takes no shape" in refusal("convert y.npy z.npy --shape 120")


@pytest.mark.parametrize("dtype", ["bfloat16", "int4", "float8_e5m2"])
def test_what_np_save_makes_of_ml_dtypes_is_read(run, refusal, dtype):
    array = X.astype(getattr(ml_dtypes, dtype))
    np.save("a.npy", array)
    line = "convert a.npy b.npy --dtype float32"
    if array.dtype.kind == "V":
        assert "--from-dtype" in refusal(line)
        line += f" --from-dtype {dtype}"
    run(line)
    assert_same(np.load("b.npy"), array.astype(np.float32))


def test_overflow_warns_once_or_saturates(run):
    line = "convert model.safetensors y.npy --only steps --dtype steps=int16 --json"
    assert run(line)["overflowed"] == ["steps"]
    assert run.stderr.count("warning") == 1
    assert run(line + " --overflow saturate")["overflowed"] == []
    assert np.load("y.npy") == 32767


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "not a .npy file"),
        (lambda data: data[:40], "header claims"),
        (lambda data: data[:200], "truncated"),
        (lambda data: data[:-5], "metadata after the array is truncated"),
        (lambda data: data.replace(b"NUMPY\x01", b"NUMPY\x09"), "version 9.0"),
        (lambda data: data.replace(b"'shape'", b"open(1)"), "header is not"),
        (lambda data: data.replace(b"'<f4'", b"'|O' "), "pickled"),
        (lambda data: data.replace(b"'<f4'", b"'<U1'"), "not a number"),
        (lambda data: data.replace(b"'<f4'", b"'<i4'"), "the metadata says float32"),
        (lambda data: data.replace(b"5), }" + b" " * 20, b"5" * 21 + b"), }"), "truncated"),
        (lambda data: data.replace(b"4, 5)", b"4, 4)"), "follow the array"),
        (lambda data: data.replace(b"[2,3,4,5]", b"[2,3,5,4]"), "the metadata says"),
        (lambda data: data.replace(b'"version":1', b'"version":2'), "upgrade"),
        (lambda data: data.replace(b'"raw":true', b'"raw":"no"'), "lacks a valid"),
    ],
)
def test_a_damaged_file_is_refused_by_name(run, refusal, damage, cause):
    run("convert x.npy bad.npy")
    Path("bad.npy").write_bytes(damage(Path("bad.npy").read_bytes()))
    message = refusal("convert bad.npy x.npy")
    assert "bad.npy: " in message and cause in message


def test_the_npy_reader_raises_only_its_own_error(run):
    run("convert x.npy a.npy --dtype bf16 --format 'FRACTAL_Z(groups=2)'")
    data, rng, refused = Path("a.npy").read_bytes(), random.Random(0), 0
    text = [*range(128), *range(data.rindex(b"DEVADDR"), len(data))]
    with open("a.npy", "r+b", buffering=0) as file:
        for at in rng.choices(text, k=1500):
            os.pwrite(file.fileno(), bytes([rng.choice(b"019-.,:'\"\\([{}]) VOu\0\xff")]), at)
            try:
                npy.read_header(file.fileno(), "a.npy")
            except devaddr.FileFormatError:
                refused += 1
            os.pwrite(file.fileno(), data[at : at + 1], at)
    assert refused > 1000


def test_a_tensor_larger_than_the_staging_window_converts(run):
    array = np.arange(2100 * 4099, dtype=np.int32).reshape(2100, 4099)
    np.save("big.npy", array.T)
    run("convert big.npy big.npy")
    assert np.array_equal(np.load("big.npy"), array.T)


def test_the_engine_suite_reports_every_peer_and_a_summary(run):
    suite = run("bench engine --quick --threads 2 --json")["suites"]["engine"]
    peers = ["numpy", *["torch"] * bool(importlib.util.find_spec("torch"))]
    assert len(suite["cases"]) == 26
    for name, case in suite["cases"].items():
        seconds = case["seconds"]
        others = {*peers, "memcpy"} | ({"onednn"} & set(seconds))
        assert case["ratios"] == {other: seconds[other] / seconds["devaddr"] for other in others}
        assert name in run.stderr
    leads = [min(case["ratios"][peer] for peer in peers) for case in suite["cases"].values()]
    assert suite["summary"]["geometric_mean"] == pytest.approx(np.exp(np.log(leads).mean()))
    assert suite["summary"]["worst"] == min(leads)
    for other, summary in suite["summary"]["each"].items():
        ratios = {name: case["ratios"][other] for name, case in suite["cases"].items() if other in case["ratios"]}
        assert summary["geometric_mean"] == pytest.approx(np.exp(np.log([*ratios.values()]).mean()))
        assert (summary["worst_case"], summary["cases"]) == (min(ratios, key=ratios.get), len(ratios))


def test_onednn_is_timed_only_where_it_is_right(run, monkeypatch):
    if not onednn.load():
        pytest.skip("needs oneDNN")
    line = "bench engine --quick --case act_5hd --case fz --case nz --json"
    assert all("onednn" in case["ratios"] for case in run(line)["suites"]["engine"]["cases"].values())
    monkeypatch.setattr(onednn.OneDnn, "reorder", lambda *args: lambda: None)
    assert all("onednn" not in case["ratios"] for case in run(line)["suites"]["engine"]["cases"].values())
    assert "onednn left out: onednn gave a wrong result" in run.stderr


def test_the_scaled_suite_counts_memcpys_and_checks_the_values(run, monkeypatch):
    monkeypatch.setattr(quantizers, "modes", lambda options: {})  # torchao takes seconds to import
    cases = run("bench scaled --quick --json")["suites"]["scaled"]["cases"]
    assert len(cases) == 16
    assert all(case["figures"]["memcpys"] == pytest.approx(1 / case["ratios"]["memcpy"]) for case in cases.values())
    write = DeviceAddress.sync_host_to_device
    monkeypatch.setattr(DeviceAddress, "sync_host_to_device", lambda addr, x: write(addr, np.roll(x, 1)))
    with pytest.raises(devaddr.Error, match="wrong result"):
        scaled.CASES["nvfp4/quantize"](Options(1, None, quick=True))


def test_the_overhead_suite_shows_the_difference_at_start(run):
    cases = run("bench overhead --quick --case elements --case cpu --json")["suites"]["overhead"]["cases"]
    seconds, more = cases["start on cpu"]["seconds"], cases["start on cpu"]["figures"]["ms more"]
    assert more == pytest.approx(1e3 * (seconds["devaddr"] - seconds["import numpy"]))
    assert f"ms more: {round(more, 1):g}" in run.stderr
    assert ("torch" in cases["64 elements"]["ratios"]) == bool(importlib.util.find_spec("torch"))


def test_the_overhead_suite_times_the_calls_of_an_operator(run):
    cases = run("bench overhead --quick --case e --case y --json")["suites"]["overhead"]["cases"]
    assert {"operator", "use", "view", "copy", "new shape"} <= set(cases)
    assert all(case["seconds"]["devaddr"] > 0 for case in cases.values())


def test_the_weights_suite_takes_the_users_files_or_makes_one(run, device):
    os.mkdir("gpt")
    save_file({"mask": X[:1, :1], "fc": X[0, 0], "ids": np.ones((2, 3), np.int64)}, "gpt/model.safetensors")
    line = f"bench weights --quick --device {device} --json"
    assert list(run(line)["suites"]["weights"]["cases"]) == ["resnet_like"]
    cases = run(f"{line} --weights model.safetensors --weights gpt/model.safetensors")["suites"]["weights"]["cases"]
    assert list(cases) == ["model.safetensors", "gpt"]
    if device == "cpu" and importlib.util.find_spec("torch"):
        assert all("torch" in case["ratios"] for case in cases.values())


def test_the_cuda_suite_runs_on_a_gpu_and_is_skipped_elsewhere(run, device):
    need_kernels(device)
    cases = "--case small_5hd --case pinned --case pageable --case host_f64 --case scaled_mxfp4"
    suites = run(f"bench --quick {cases} --device {device} --json")["suites"]
    on_gpu = str(device).startswith("cuda")
    assert ("cuda" in suites, run.stderr.count("cuda is skipped: ")) == (on_gpu, not on_gpu)
    if on_gpu:
        cases = suites["cuda"]["cases"]
        assert len(cases) == 9
        assert "device copy" in cases["small_5hd_f16/unpack"]["ratios"]
        assert "pinned cuMemcpyAsync" in cases["pageable/download"]["ratios"]


def test_the_chart_puts_every_ratio_in_its_place(run):
    os.rename("model.safetensors", "<a&b>")
    line = "bench engine weights --quick --device cpu --weights '<a&b>' --case nz --case '&' --chart c.svg --json"
    cases = [item for suite in run(line)["suites"].values() for item in suite["cases"].items()]
    ratios = {f"{name}, {other}: {x:.2f}x": x for name, case in cases for other, x in case["ratios"].items()}
    chart = ElementTree.parse("c.svg").getroot()
    places = {mark[0].text: float(mark.get("transform")[10:].split()[0]) for mark in chart.iterfind("{*}path/*/..")}
    across = [places[title] for title in sorted(ratios, key=ratios.get)]
    assert across == sorted(across) and across[0] < across[-1]
    assert "<a&b>" in chart.itertext()


def test_the_benchmark_refuses_a_wrong_result(refusal, monkeypatch):
    monkeypatch.setattr("devaddr.cli.bench.engine.pack", lambda *args, **kwargs: None)
    assert "mat_nz_i8/pack: devaddr gave a wrong result" in refusal("bench engine --quick --case i8/pack")
