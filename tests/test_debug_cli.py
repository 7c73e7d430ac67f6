"""`inspect`, `diff` and `convert` on runs and on other tools' dumps, and the reports."""

import csv
import io
import json
import random
import shlex
import struct
from html.parser import HTMLParser
from pathlib import Path

import ml_dtypes
import numpy as np
import oracle
import pytest
from safetensors.numpy import load_file, save_file

import devaddr
from devaddr import DeviceAddress, cli, debug

X = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float16)
X_5HD = oracle.pack(X, "NC1HWC0")
OPERATOR = "Conv2D.conv1.2.7.1623124369613540"
COLUMNS = (
    "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,L2Norm Value"
)
TABLE = f'{COLUMNS}\nReLU,Default/relu-op3,0,0,30,output,0,8,float32,"(1,2)",4,3,5,\n'


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "0")

    def run(line, status=0):
        got = cli.main(shlex.split(line))
        out, run.stderr = capsys.readouterr()
        assert got == status, out + run.stderr
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out

    np.save("x.npy", X)
    return run


def record(directory, tensors):
    with debug.Recorder(directory) as recorder:
        for name, tensor in tensors.items():
            recorder.record(tensor, name)


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def operator_dump(output=X_5HD):
    """An NCHW input, an absent one, and an NC1HWC0 output. Dims come packed or one by one."""
    packed, listed = field(1, b"".join(map(varint, X.shape))), b"".join(field(1, size) for size in output.shape)
    first = field(1, 2) + field(3, packed) + field(5, X.nbytes)
    result = field(1, 2) + field(2, 3) + field(3, listed) + field(6, output.nbytes) + field(7, packed)
    header = field(1, b"2.0") + field(3, result) + field(4, first) + field(4, b"") + field(6, b"conv1")
    return struct.pack("<Q", len(header)) + header + X.tobytes() + output.tobytes()


def atb_dump():
    return b"$Version=1.0\n$Object.Count=1\nformat=2\ndtype=1\ndims=2,3,4,5\n$End=1\n" + X.tobytes()


def test_diff_names_the_first_divergence_and_the_first_nan(run):
    record("good", {"c": X, "b": X, "a": X})
    record("bad", {"c": X, "b": X + 1, "a": X * np.nan})
    assert "all 3 tensors agree" in run("diff good good")
    text = run("diff bad good", 1)
    assert "first to diverge: b\n" in text and "first NaN: a (120 in A, 0 in B)" in text
    assert run.stderr == ""
    found = run("diff bad good --json", 1)
    assert (found["first_divergence"], found["first_nan"], found["tensors"][2]["passing_atol"]) == ("b", "a", "inf")
    advice = text.partition("it would pass with ")[2].partition("\n")[0]
    assert run(f"diff bad good {advice} --json", 1)["first_divergence"] == "a"
    rows = csv.DictReader(io.StringIO(run("diff bad good --csv", 1)))
    assert [(row["name"], row["result"]) for row in rows] == [("c", "same"), ("b", "differs"), ("a", "differs")]
    assert "first NaN: a" in run("inspect bad")


@pytest.mark.parametrize(
    ("value", "in_json", "in_csv"),
    [
        (-5.5, -5.5, "-5.5"),
        (-5, -5, "-5"),
        (-np.inf, "-inf", "-inf"),
        (1 - 2j, "(1-2j)", "(1-2j)"),
        ("-5", "-5", "'-5"),
    ],
)
def test_the_worst_values_are_printed_as_numbers_where_they_can_be(run, value, in_json, in_csv):
    for name, each in {"a": value, "b": type(value)(1)}.items():
        DeviceAddress.from_host([each], device="cpu").dump(name)
    assert run("diff a.npy b.npy --json", 1)["tensors"][0]["worst_values"][0] == in_json
    assert next(csv.DictReader(io.StringIO(run("diff a.npy b.npy --csv", 1))))["worst_value_a"] == in_csv


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("", ["--shape", "--from-dtype"]),
        ("--shape 2,3 --dtype float32", ["--from-dtype"]),
        ("--from-dtype float32", ["--shape"]),
    ],
)
def test_raw_bytes_ask_for_just_the_options_that_are_missing(run, given, asked):
    Path("x.bin").write_bytes(bytes(24))
    run(f"convert x.bin o.npy {given}", 2)
    assert [word for word in run.stderr.replace(";", "").split() if word.startswith("--")] == asked


def test_unmatched_tensors_fail_unless_they_are_mapped_or_ignored(run):
    record("a", {"x": X, "mine": X})
    save_file({"x": X, "theirs": X}, "b.safetensors")
    assert "only in A: mine\nonly in B: theirs\nall 1 tensors agree, and 2 found no partner" in run(
        "diff a b.safetensors", 1
    )
    run("diff a b.safetensors --common")
    Path("map.csv").write_text("\ufeffmine; theirs;\r\n\r\n")
    assert "all 2 tensors" in run("diff a b.safetensors --map map.csv")
    record("c", {"other": X})
    assert "nothing was compared" in run("diff a c --common", 2)


def test_a_damaged_file_does_not_stop_a_run(run):
    record("a", {"x": X, "y": X})
    Path("a/rank_0/step_0/x.npy").write_bytes(b"")
    for line in ("inspect a --json", "diff a a --json"):
        assert [row["name"] for row in run(line, 2)["tensors"]] == ["y"]
        assert "x.npy: not a .npy file" in run.stderr
    assert [row["name"] for row in run("convert a b/ --json", 2)["tensors"]] == ["y"]


def test_linked_directories_are_compared(run):
    for side, values in (("a", X), ("b", X + 1)):
        record(side, {"same": X})
        Path(f"{side}-disk").mkdir()
        np.save(f"{side}-disk/x.npy", values)
        Path(side, "more").symlink_to(f"../{side}-disk")
        Path(f"{side}-disk", "loop").symlink_to(f"../{side}")
    assert {row["name"]: row["passed"] for row in run("diff a b --json", 1)["tensors"]} == {
        "same": True,
        "more/x": False,
    }


def test_statistics_say_that_they_are_and_see_past_a_mask(run):
    for side, values in (("a", [-1e9, 1, 2]), ("b", [-1e9, 2, 1]), ("c", [-1e9, 1, 3])):
        with debug.Recorder(side, stats_only=True) as recorder:
            recorder.record(np.float32(values), "scores")
    assert "only statistics were compared for 1" in run("diff a b")
    assert "max is 2 in A and 3 in B" in run("diff a c", 1)


def test_a_sharded_checkpoint_is_read_by_its_index(run):
    save_file({"x": X}, "1.safetensors")
    save_file({"y": -X}, "2.safetensors")
    Path("m.index.json").write_text(json.dumps({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}}))
    run("convert m.index.json whole.safetensors")
    np.testing.assert_equal(load_file("whole.safetensors"), {"x": X, "y": -X})
    Path("m.index.json").write_text(json.dumps({"weight_map": {"y": "1.safetensors"}}))
    run("inspect m.index.json", 2)
    assert "'y' in 1.safetensors" in run.stderr


def test_formats_describes_only_what_an_address_would_hold(run):
    plain, grouped = run("formats FRACTAL_Z FRACTAL_Z(groups=2) --json")["formats"]
    assert plain["pattern"] != grouped["pattern"]
    for line, cause in (("FRACTAL_Z(groups=2", "')'"), ("--shape 1x3x4x4 --dtype string", "strings")):
        run(f"formats {line}", 2)
        assert cause in run.stderr


def test_an_operator_dump_pairs_with_other_kinds_by_its_printed_name(run):
    Path("npu").mkdir()
    np.save(f"npu/{OPERATOR}.output.0.ND.npy", X)
    record("cpu", {"stem": X})
    Path("map.csv").write_text("conv1:output.0,stem")
    run("convert npu all.safetensors")
    for line in ("npu cpu --map map.csv", "npu all.safetensors"):
        assert [row["name"] for row in run(f"diff {line} --json")["tensors"]] == ["conv1:output.0"]


def test_convert_does_not_double_a_run_or_drop_tensors_in_silence(run):
    with debug.Recorder("run", stats_only=True) as recorder:
        recorder.record(X, "summary")
    np.save("run/x.npy", X)
    for output in ("run", "run/plain/"):
        run(f"convert run {output}", 2)
    assert list(debug.stats("run")) == ["x", "summary"]
    run("convert run plain/")
    assert "left out 1" in run.stderr


def test_plain_files_go_in_natural_order(run):
    for name in ("block/layer10", "block/layer9"):
        save(f"a/{name}.npy", X)
    assert [row["name"] for row in run("inspect a --json")["tensors"]] == ["block/layer9", "block/layer10"]


def test_mindspore_trees_pair_by_operator(run):
    new, old = "new/rank_0/Net/0/5/", "old/rank_3/Net/1/0/"
    save(f"{new}Conv2D.Default_conv-op1.0.0.11.input.0.DefaultFormat.bfloat16.npy", np.float32([1, 2]))
    save(f"{new}Conv2D.Default_conv-op1.0.0.12.output.0.DefaultFormat.float16.npy", X)
    save(f"{new}Add.Default_add-op2.0.0.20.output.1.DefaultFormat.float16.npy", X)
    Path(f"{new}statistic.csv").write_text(TABLE)
    save(f"{old}Conv2D.Default--conv-op1.4.9.101.input.0.DefaultFormat.npy", np.float32([1.001, 2]))
    save(f"{old}Conv2D.Default--conv-op1.4.9.102.output.0.NC1HWC0.npy", oracle.pack(X, devaddr.Format("NC1HWC0", c0=8)))
    save(f"{old}123.npy", X)
    Path(f"{old}mapping.csv").write_text("123.npy,Add.Default--add-op2.4.9.103.output.1.DefaultFormat.npy\n")
    save(f"{old}ReLU.Default--relu-op3.4.9.104.output.0.DefaultFormat.npy", np.float32([[3, 4]]))
    rows = run("inspect new --json")["tensors"]
    assert [(row["name"], row["dtype"], row["step"]) for row in rows] == [
        ("Default_conv-op1:input.0", "bfloat16", 5),
        ("Default_conv-op1:output.0", "float16", 5),
        ("Default_add-op2:output.1", "float16", 5),
        ("Default_relu-op3:output.0", "float32", 5),
    ]
    assert "keeps its padding" in run("inspect old")
    assert "all 4 tensors agree" in run("diff old new")
    run("convert old copy/ --only '*add*' --dtype float32")
    assert "all 1 tensors agree" in run("diff copy new --common")
    save(f"{new}Conv2D.Default_conv-op1.0.0.12.output.0.DefaultFormat.float16.npy", -X)
    assert run("diff old new --json", 1)["first_faulty_operator"] == "Default_conv-op1"


def test_a_table_is_read_after_a_spreadsheet_saved_it(run):
    text = TABLE.replace(",", ";").replace("1;2", "1,2").replace(";3;", ";N/A;")
    Path("statistic.csv").write_text(text, "utf-8-sig", newline="\r\n")
    (row,) = run("inspect statistic.csv --json")["tensors"]
    assert (row["shape"], row["max"], row["min"], row["norm"]) == ([1, 2], 4, None, 5)


def test_a_table_names_the_cell_that_is_not_a_number(run):
    Path("statistic.csv").write_text(TABLE.replace("output,0,", "output,1.0,"))
    assert run("inspect statistic.csv --json")["tensors"][0]["slot"] == 1
    for old, new, cause in ((",4,", ',"4,5",', "'max value' has '4,5'"), (",30,", ",1.6E+15,", "'timestamp' has")):
        Path("statistic.csv").write_text(TABLE.replace(old, new))
        run("inspect statistic.csv", 2)
        assert f"line 2: column {cause}" in run.stderr


def test_a_line_of_a_map_that_names_nothing_is_reported(run):
    record("a", {"conv": X, "fc": X})
    record("b", {"stem": X, "head": -X})
    Path("map.csv").write_text("conv,stem\nfc,haed")
    run("diff a b --map map.csv --common")
    assert "B lacks 'haed'" in run.stderr and "for A" not in run.stderr
    Path("map.csv").write_text("conv,stem\nfc,head")
    run("diff a b --map map.csv", 1)
    assert not run.stderr


def test_the_options_of_a_format_may_be_typed_as_in_python(run):
    (row,) = run("""formats "FRACTAL_Z(groups = 2, C0=8, axes='NC')" --json""")["formats"]
    assert row["name"] == "FRACTAL_Z(groups=2, c0=8, axes=NC)"


def test_a_blocked_dump_takes_its_shape_from_the_user(run):
    name = "Conv2D.conv.0.0.12.output.0.FracZ.float16.npy"
    save(name, oracle.pack(X, "FRACTAL_Z"))
    run(f"convert {name} y.npy --format NHWC", 2)
    assert "give --shape" in run.stderr
    run(f"convert {name} y.npy --shape 2x3x4x5")
    np.testing.assert_array_equal(np.load("y.npy"), X, strict=True)


def test_cann_operator_dumps(run):
    Path(OPERATOR).write_bytes(operator_dump())
    rows = run(f"inspect {OPERATOR} --json")["tensors"]
    assert [(row["name"], row["format"], row["shape"], row["max"]) for row in rows] == [
        ("conv1:input.0", "DefaultFormat", [2, 3, 4, 5], X.max()),
        ("conv1:output.0", "NC1HWC0", [2, 3, 4, 5], X.max()),
    ]
    run(f"convert {OPERATOR} op.safetensors")
    np.testing.assert_array_equal(load_file("op.safetensors")["conv1:output.0"], X, strict=True)
    dirty = X_5HD.copy()
    dirty[0, 0, 0, 0, 15] = 1
    Path("renamed").write_bytes(operator_dump(dirty))
    assert "conv1:output.0 has 1 nonzero elements of padding" in run("inspect renamed")
    run(f"diff renamed {OPERATOR} --rtol 0")


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("output_0.bin", X_5HD.tobytes(), "--shape '(2, 3, 4, 5)' --dtype fp16 --format NC1HWC0"),
        ("conv_output_0_shape_2_1_4_5_16_Float16_NC1HWC0.bin", X_5HD.tobytes(), ""),
        (f"{OPERATOR}.output.0.2_4_5_3.float16.NHWC.bin", X.transpose(0, 2, 3, 1).tobytes(), ""),
        (f"{OPERATOR}.input.0.ND.BF16", X.astype(ml_dtypes.bfloat16).tobytes(), "--shape 2,3,4,5"),
        ("outtensor0.bin", atb_dump(), ""),
    ],
    ids=["raw", "early MindSpore", "msaccucmp", "msprobe", "ATB"],
)
def test_files_of_bytes(run, name, data, options):
    Path(name).write_bytes(data)
    assert "all 1 tensors agree" in run(f"diff {name} x.npy {options}")
    Path(name).write_bytes(data[:-2])
    run(f"inspect {name} {options}", 2)
    assert name in run.stderr and "bytes, not" in run.stderr


def test_options_describe_only_the_side_that_needs_them(run):
    np.save("packed.npy", X_5HD.astype(ml_dtypes.bfloat16))
    run("diff x.npy packed.npy", 2)
    assert "name the type with --dtype" in run.stderr
    run("diff x.npy packed.npy --dtype bf16 --format NC1HWC0 --shape 2x3x4x5")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.bin", b"", "give --shape"),
        ("a.pt", b"\x80\x04N.", "not .npy, safetensors or an operator dump"),
        (OPERATOR, operator_dump()[:-1], "truncated: output 0"),
        (OPERATOR, b"\xff" * 99, "header claims"),
        ("a.bin", atb_dump().replace(b"2,3,4,5", b"9999999999,9999999999"), "too large"),
        ("statistic.csv", TABLE.replace(",5,", ",x,").encode(), "line 2"),
        ("statistic.csv", b"a,b\n", "no column 'op name'"),
        ("statistic.csv", TABLE.replace("Default/relu-op3", "").encode(), "has no name"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named_with_its_cause(run, name, data, cause):
    Path(name).write_bytes(data)
    for line in (f"inspect {name}", f"diff x.npy {name}"):
        run(line, 2)
        assert name in run.stderr and cause in run.stderr


@pytest.mark.parametrize("name", [OPERATOR, "a.bin", "statistic.csv", "devaddr-run.jsonl"])
def test_a_reader_raises_only_its_own_error(tmp_path, name):
    journal = Path(__file__).parent / "fixtures/run-stats-v1/rank_0/devaddr-run.jsonl"
    data = {OPERATOR: operator_dump(), "a.bin": atb_dump(), "statistic.csv": TABLE.encode()}.get(name)
    data, rng, refused, path = data or journal.read_bytes(), random.Random(0), 0, tmp_path / name
    for _ in range(150):
        damaged, at = bytearray(data), rng.randrange(70 if data.endswith(X_5HD.tobytes()[-8:]) else min(len(data), 400))
        damaged[at : at + rng.choice([0, 1, 1, 1, 5])] = rng.choices(b'\0\1\2\x08\x1a\x7f\x80\xff019-.,"[\n', k=1)
        path.unlink(missing_ok=True)
        path.write_bytes(damaged)
        try:
            debug.stats(path)
            debug.diff(path, path)
        except devaddr.FileFormatError as error:
            assert name in str(error)
            refused += 1
    assert refused > 10


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("line", "status", "maps"), [("diff a b", 1, 3), ("inspect a", 0, 4)])
def test_names_stay_text_and_reports_stand_alone(run, line, status, maps):
    hostile = "=1+1</td><script>alert($x)</script>\x1b[2J"
    odd = {"scalar": 1.5, "huge": [1e308, -1e308, np.nan], "shape": X, "empty": np.zeros(0), "words": ["a"]}
    record("a", {hostile: X, **odd})
    record("b", {hostile: -X, **odd, "scalar": 2.5, "huge": [-1e308, 1e308, 0], "shape": X[0], "words": ["b"]})
    assert "\x1b" not in run(f"{line} --html r.html", status)
    page = Page("r.html")
    assert (page.tags.count("script"), page.tags.count("img"), page.tags.count("circle")) == (1, maps, 6)
    assert hostile[:-4] in page.text and all(link.startswith(("#", "data:")) for link in page.links)
    assert next(csv.DictReader(io.StringIO(run(f"{line} --csv", status))))["name"].startswith("'=1+1")
    run(f"{line} --html x.npy", 2)


@pytest.mark.parametrize(
    ("format", "shape"), [("NC1HWC0", (1, 3, 2, 2)), ("NHWC", (1, 3, 2, 2)), ("FRACTAL_NZ", (3, 5))]
)
def test_the_picture_of_a_format_is_its_memory(run, format, shape):
    lines = run(f"formats {format} --shape '{shape}'").splitlines()
    cells = [line.partition("]")[2].partition("(")[0].split() for line in lines if line.startswith("  [")]
    image = oracle.pack(np.arange(1, np.prod(shape) + 1).reshape(shape), format)
    assert cells == [[str(n - 1) if n else "." for n in row] for row in image.reshape(-1, image.shape[-1])]
