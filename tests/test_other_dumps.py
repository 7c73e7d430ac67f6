"""The trees of msprobe, ATB and MindSpore, maps between frameworks, and what `diff` prints of a run."""

# ruff: noqa: F811 (the fixture `run` is imported)
import json
import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from test_debug_cli import record, run, save  # noqa: F401

import devaddr
from devaddr import debug

pytestmark = pytest.mark.usefixtures("run")
X = np.random.default_rng(0).standard_normal((2, 4)).astype(np.float32)


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def msprobe(folder, weight=1.0, save_tensor=None):
    """Two modules, whose names are not in the order of their calls."""

    def tensor(name, x):
        figures = {"Max": x.max(), "Min": x.min(), "Mean": x.mean(), "Norm": np.linalg.norm(x)}
        entry = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": x.shape} | {
            key: float(value) for key, value in figures.items()
        }
        if save_tensor:
            Path(folder, "dump_tensor_data").mkdir(parents=True, exist_ok=True)
            save_tensor(x, f"{folder}/dump_tensor_data/{name}.pt")
        return entry | ({"data_name": f"{name}.pt"} if save_tensor else {})

    def call(name, x, y):
        inputs = [tensor(f"{name}.input.0", x), {"type": "int", "value": 1}, None]
        return {name: {"input_args": inputs, "input_kwargs": {}, "output": [tensor(f"{name}.output.0", y)]}}

    data = call("Module.z.ReLU.forward.0", X, X.clip(0)) | call("Module.a.Mul.forward.0", X.clip(0), weight * X.clip(0))
    write(f"{folder}/dump.json", json.dumps({"dump_data_dir": "/elsewhere", "data": data}).encode())


def test_msprobe_statistics_pair_across_process_ids(run):
    for step in (0, 1):
        msprobe(f"good/step{step}/proc11")
        msprobe(f"bad/step{step}/proc22", 1 + step)
    found = run("diff bad good --json", 1)
    assert (len(found["tensors"]), found["only_a"], found["notes"]) == (8, [], [])
    assert found["first_divergence"] == "Module.a.Mul.forward.0.output.0 (step 1)"
    assert found["first_faulty_operator"] == "Module.a.Mul.forward.0"
    assert debug.stats("good/step0/proc11/dump.json")["Module.z.ReLU.forward.0.input.0"].min == X.min()
    write("good/step0/proc11/dump.json", b'{"data": {"x": {"output": [{"dtype": "a", "shape": 1.5}]}}}')
    run("inspect good", 2)
    assert "dump.json" in run.stderr


def test_without_pytorch_msprobe_gives_statistics_and_says_so(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    msprobe("a/step0/rank0", save_tensor=lambda x, path: write(path, b"PK\3\4"))
    text = run("diff a a")
    assert "PyTorch is not installed" in text and "only statistics were compared for 4" in text


def test_msprobe_tensors_are_read_and_converted(run):
    torch = pytest.importorskip("torch")
    for folder, weight in (("good/step0/proc1", 1), ("bad/step0/proc2", -1)):
        msprobe(folder, weight, lambda x, path: torch.save(torch.tensor(x), path))
    result = debug.diff("bad", "good")
    assert result.tensors[result.first_divergence].mismatches == np.count_nonzero(X > 0)
    run("convert good x.npy --only Module.z.ReLU.forward.0.input.0")
    np.testing.assert_array_equal(np.load("x.npy"), X)
    record("port", {"mul": X.clip(0), "other": X})
    Path("map.csv").write_text("Module.a.Mul.forward.0,mul")
    assert [row["name"] for row in run("diff good port --map map.csv --common --json")["tensors"]] == [
        "Module.a.Mul.forward.0.output.0"
    ]


def test_files_of_torch_hold_tensors_and_nothing_else(run):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    tensors = {"view": x.T[1::2], "narrow": x.bfloat16(), "wide": x[1].expand(3, 4), "empty": x[:0], "one": x[1, 2]}
    torch.save(tensors, "a.pt")
    expected = {"view": X.T[1::2], "narrow": X.astype(ml_dtypes.bfloat16), "wide": X[[1] * 3], "empty": X[:0]}
    assert debug.diff("a.pt", expected | {"one": X[1, 2]}, rtol=0)
    run("convert a.pt a.safetensors", 2)
    assert "'view'" in run.stderr and "contiguous" in run.stderr
    torch.save(Path("object"), "b.pt")
    write("c.pt", Path("a.pt").read_bytes()[:300])
    for path, cause in (("b.pt", "never loaded"), ("c.pt", "cannot load")):
        with pytest.raises(devaddr.FileFormatError, match=f"{path}.*{cause}"):
            debug.stats(path)


def test_tensordump_gives_the_order_and_the_dtype(run):
    for folder, factor, first in (("good", 2, 8), ("bad", 3, 98)):
        for count, (name, x) in enumerate({"stem_1": X, "mid": factor * X, "head": factor * X + 1}.items(), first):
            save(f"{folder}/{name}_float32_{count}.npy", x)
    result = debug.diff("bad", "good")
    assert (list(result.tensors), result.first_divergence, result.notes) == (["stem_1", "mid", "head"], "mid", ())
    with debug.Recorder("steps") as recorder:
        for step in range(2):
            save(f"repeats/y_float32_{step}.npy", X + step)
            recorder.record(X + step, "fc")
            recorder.step()
    Path("map.csv").write_text("y,fc")
    assert "all 2 tensors agree" in run("diff repeats steps --map map.csv")
    save("y_bfloat16_3.npy", X.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert debug.diff("y_bfloat16_3.npy", X).dtypes == ("bfloat16", "float32")


@pytest.mark.parametrize("folders", [("proc12", "proc3456"), ("out_20250101_120000", "out_20250302_093015")])
def test_a_guessed_order_and_files_passed_over_are_said(run, folders):
    for side, folder in zip("ab", folders):
        for name in "xy":
            save(f"{side}/{folder}/{name}.npy", X)
    write("a/more.npz", b"")
    write("a/dump.json", b"[]")
    text = run("diff a b")
    assert "order is a guess" in text and "more.npz" in text and "all 2 tensors agree" in text
    assert len(run("inspect a --json")["notes"]) == 2
    record("c", {"y": X, "x": X})
    result = debug.diff(f"b/{folders[1]}", "c")
    assert (list(result.tensors), result.notes) == (["y", "x"], ())


def atb(path, values, dims="2,4"):
    header = f"$Version=1.0\nformat=2\ndtype=0\ndims={dims}\n"
    reference, data = (f"data={values}\n", b"") if isinstance(values, str) else ("", values.tobytes())
    write(path, f"{header}{reference}$End=1\n".encode() + data)


ATB_TABLE = (
    "Device and PID,Execution Count,Op Name,Op Type,Op Id,Input/Output,Index,Dtype,Format,Shape,Max,Min,Mean,Norm,"
    "Tensor Path\n0_1,0,Layer/Add,Add,2_0,output,0,bf16,nd,2x4,{},N/A,N/A,N/A,N/A\n"
)


def test_atb_trees_go_in_execution_order_and_resolve_duplicates(run):
    for folder, y in (("good/data/0_111/3", X + 1), ("bad/data/0_22222/3", X + 2)):
        atb(f"{folder}/2_Layer/before/intensor0.bin", X)
        atb(f"{folder}/2_Layer/0_Add/before/intensor0.bin", "2_intensor0.bin", "8")
        atb(f"{folder}/2_Layer/0_Add/0_AddKernel/before/intensor0.bin", "intensor0.bin")
        atb(f"{folder}/2_Layer/0_Add/after/outtensor0.bin", y)
        atb(f"{folder}/2_Layer/after/outtensor0.bin", "2_0_outtensor0.bin")
        atb(f"{folder}/10_Head/before/intensor0.bin", y)
        write(f"{folder}/statistic.csv", ATB_TABLE.format("N/A").encode())
    found = run("diff bad good --json", 1)
    assert [(row["name"], row["max_abs"] > 0.9) for row in found["tensors"]] == [
        ("2_Layer/before/intensor0", False),
        ("2_Layer/0_Add/before/intensor0", False),
        ("2_Layer/0_Add/after/outtensor0", True),
        ("2_Layer/after/outtensor0", True),
        ("10_Head/before/intensor0", True),
    ]
    assert found["first_faulty_operator"] == "2_Layer/0_Add" and "without their values" in found["notes"][0]
    assert debug.diff("good/data/0_111/3/2_Layer/0_Add/before/intensor0.bin", X.ravel(), rtol=0)
    atb("good/data/0_111/3/2_Layer/after/outtensor0.bin", "7_outtensor0.bin")
    run("inspect good", 2)
    assert "'7_outtensor0.bin', which is not in this dump" in run.stderr


def test_an_atb_duplicate_may_refer_to_another(run):
    atb("dump/0_Add/after/outtensor0.bin", X)
    atb("dump/1_Mul/before/intensor0.bin", "0_outtensor0.bin")
    atb("dump/2_Sub/before/intensor0.bin", "1_intensor0.bin")
    assert debug.diff("dump/2_Sub/before/intensor0.bin", X, rtol=0)
    atb("dump/0_Add/after/outtensor0.bin", "2_intensor0.bin")
    run("inspect dump", 2)
    assert "circle" in run.stderr


def test_atb_statistics_are_compared(run):
    write("a/0_1/0/statistic.csv", ATB_TABLE.format(5).encode())
    write("b/0_2/0/statistic.csv", ATB_TABLE.format(9).encode())
    text = run("diff a b", 1)
    assert "first to diverge: 2_Layer/0_Add/after/outtensor0" in text and "max is 5 in A and 9 in B" in text


@pytest.mark.parametrize(
    ("described", "values"),
    [
        ("2_4_kNumberTypeFloat32", X),
        ("0_kNumberTypeInt", np.int32(7)),
        ("0_Float16", np.float16(2.5)),
        ("_kNumberTypeBool", np.True_),
        ("0_Float32", X[0, :0]),
    ],
)
def test_early_names_of_mindspore(described, values):
    name = f"Default--op1_output_0_shape_{described}_DefaultFormat.bin"
    write(name, values.tobytes())
    found = debug.diff(name, values, rtol=0)
    assert found and found.shapes[0] == values.shape and found.dtypes[0] == values.dtype.name


@pytest.mark.parametrize(
    "operator", ["Default_fc_MatMul-op0", "Default/fc/MatMul-op0", "Default_fc_MatMul-op0:output.0"]
)
def test_one_row_pairs_an_operator_with_a_recorded_name_at_every_step(run, operator):
    with debug.Recorder("torch") as recorder:
        for step in range(3):
            start = f"ms/rank_0/Net/1/{step}/MatMul.Default_fc_MatMul-op0.0.0.{step}"
            save(f"{start}1.input.0.DefaultFormat.Float32.npy", X)
            save(f"{start}2.output.0.DefaultFormat.Float32.npy", X + step)
            recorder.record(X + min(step, 1), "fc")
            recorder.step()
    run("diff ms torch --common", 2)
    assert "A has Default_fc_MatMul-op0; B has fc;" in run.stderr
    for line, row in (("ms torch", f"{operator},fc"), ("torch ms", f"fc;{operator}")):
        Path("map.csv").write_text(
            f"Names\n# by model\n{row}{row[2] if row[2] == ';' else ','}checked, twice, by eye\n"
        )
        found = run(f"diff {line} --map map.csv --common --json", 1)
        assert [each["passed"] for each in found["tensors"]] == [True, True, False] and not run.stderr


def test_one_row_pairs_all_that_watch_recorded_of_a_module(run):
    for side in ("act", "relu"):
        record(side, {side: X, f"{side}#2": -X, f"{side}#2.grad_input": 2 * X, f"{side}.grad_input": 3 * X})
    Path("map.csv").write_text("act,relu")
    assert "all 4 tensors agree" in run("diff act relu --map map.csv")


def test_the_tolerance_that_is_printed_passes_the_whole_run(run):
    record("good", {"a": X, "b": X, "c": [1, 2]})
    record("bad", {"a": X + 0.01, "b": (X + 3).astype(np.float16), "c": [1, 3]})
    record("longer", {"a": X + 0.01, "b": X, "c": [1, 2], "d": X})
    (advice,) = re.findall("it would pass with (.*)", run("diff longer good", 1))
    run(f"diff longer good {advice}")
    (advice,) = re.findall("it would pass with (.*)", run("diff bad good", 1))
    run(f"diff bad good {advice}")
    found = run("diff bad good --json", 1)
    assert debug.diff("bad", "good", rtol=found["passing_rtol"], atol=found["passing_atol"])


def test_the_report_starts_with_the_first_failure_and_explains_its_chart(run):
    record("good", {f"block{number}": X for number in range(5)})
    record("bad", {f"block{number}": (X if number < 3 else -X).astype(np.float16) for number in range(5)})
    run("diff bad good --html r.html", 1)
    source = Path("r.html").read_text()
    assert re.search("<h1.*block3</h1>", source) and source.index("<h3>block3") < source.index("<table")
    labels = re.findall(r">([^<>]+)</text>", source.partition("</svg>")[0])
    assert {"agrees", "differs", "noise band", "block0", "block4"} <= set(labels)
    run("diff bad good --rtol 0.01 --html r.html", 1)
    source = Path("r.html").read_text()
    assert "noise band" not in source and "<button>cosine" in source
