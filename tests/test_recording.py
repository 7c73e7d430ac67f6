"""What `Recorder.record` takes, and `Recorder.watch`."""

import copy
import pickle
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import run_python, run_script
from test_process import FORK

import devaddr
from devaddr import DeviceAddress, debug

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)
ROUNDED = X.astype(ml_dtypes.bfloat16)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize("options", [{}, {"directory": "run"}, {"directory": "run", "stats_only": True}])
def test_a_widened_tensor_is_judged_at_its_own_precision(device, options):
    wide = ROUNDED.astype(np.float32)
    with debug.Recorder(**options) as recorder:
        recorder.record(wide, "array", dtype="bfloat16")
        recorder.record(DeviceAddress.from_host(wide, device=device), "address", dtype="bf16")
        recorder.record(np.arange(300), "ids", dtype="bfloat16")
    assert [stats.dtype for stats in debug.stats(recorder).values()] == ["bfloat16", "bfloat16", "int64"]
    assert debug.diff(recorder, {"array": X, "address": X, "ids": np.arange(300)})
    assert not debug.diff({"array": wide}, {"array": X})


def test_a_dtype_that_the_values_cannot_have_had_is_refused():
    with debug.Recorder() as recorder:
        for dtype in ("float64", "int8", "bfloat17"):
            with pytest.raises(devaddr.DTypeError, match=dtype):
                recorder.record(X, "x", dtype=dtype)
        with pytest.raises(devaddr.CastOverflowError):
            recorder.record(1e9 * X, "x", dtype="float16")


def test_a_dropped_value_warns_once():
    with debug.Recorder(names="x") as recorder, warnings.catch_warnings(record=True, action="always") as caught:
        assert [recorder.record(value, name) for name in "yx" for value in (1, 2, 3)] == [0, 0, 0, 1, 0, 0]
    assert [(each.filename, "'x'" in str(each.message)) for each in caught] == [(__file__, True)]


def test_tuples_and_dicts_are_taken_apart():
    with debug.Recorder() as recorder:
        recorder.record((X, None, -X, {"k": [(X,)]}), "t")
        recorder.record({"loss": 0.5, "none": None}, "d")
        recorder.record((1, 2), "numbers")
    shapes = {name: stats.shape for name, stats in debug.stats(recorder).items()}
    assert shapes == {"t": X.shape, "t:2": X.shape, "t[k][0][0]:3": X.shape, "d[loss]": (), "numbers": (2,)}
    np.testing.assert_array_equal(recorder.get("t", slot=2), -X)
    assert debug.diff({"t": (X, X)}, {"t": (X, -X)}).first_divergence == "t:1"
    with pytest.warns(RuntimeWarning, match="stacked"):
        debug.stats((X, X))


def test_a_journal_survives_a_full_disk():
    source = """
        import contextlib, os, resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)

        @contextlib.contextmanager
        def room_for(nbytes):
            resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
            with contextlib.suppress(OSError):
                yield
                os._exit(3)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        with room_for(5):
            devaddr.debug.Recorder("run", stats_only=True)
        with devaddr.debug.Recorder("run", stats_only=True) as recorder:
            with room_for(40):
                recorder.record(1, "lost")
                devaddr.debug.stats(recorder)
            recorder.record(2, "kept")
    """
    assert run_script(source, "cpu").returncode == 0
    assert list(debug.stats("run")) == ["kept"]


def test_only_models_are_watched():
    with debug.Recorder() as recorder, pytest.raises(devaddr.ArgumentError, match=r"Module.*Cell.*function"):
        recorder.watch(lambda x: x)


def network(torch):
    nn = torch.nn

    class Head(nn.Module):
        def forward(self, x):
            return x + 1, None, {"parts": [2 * x, 3 * x], "count": 7}

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.relu, self.tanh, self.head = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Tanh(), Head()

        def forward(self, x):
            y = self.fc(x)
            self.relu(y)  # for its effect on y
            return self.head(self.tanh(self.tanh(y)) + y)[0]

    return Network()


@pytest.mark.parametrize("directory", [None, "run"])
def test_watch_records_every_call_and_changes_nothing(torch, directory):
    model, x = network(torch), torch.tensor(X)
    expected = model(x)
    with debug.Recorder(directory) as recorder:
        recorder.watch(model)
        assert torch.equal(model(x), expected)
        copy.deepcopy(model)(x)
    model(x)
    names = ["fc", "relu", "tanh", "tanh#2", "head", "head[parts][0]:2", "head[parts][1]:2", "(model)"]
    assert list(debug.stats(recorder)) == names
    y = X @ model.fc.weight.detach().numpy().T + model.fc.bias.detach().numpy()
    np.testing.assert_allclose(recorder.get("fc"), y, atol=1e-6)
    np.testing.assert_allclose(recorder.get("tanh#2"), np.tanh(np.tanh(y.clip(0))), atol=1e-6)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    with pytest.raises(devaddr.StateError, match="closed"):
        recorder.watch(model)


def test_watch_obeys_the_filters_and_counts_calls_by_step(torch):
    model = network(torch)
    with debug.Recorder("run", names="tanh", steps=[0, 2]) as recorder:
        recorder.watch(model)
        with pytest.raises(devaddr.ArgumentError, match="already"):
            recorder.watch(model)
        for _ in range(3):
            model(torch.tensor(X))
            recorder.step()
    assert list(debug.stats("run")) == [f"{name} (step {step})" for step in (0, 2) for name in ("tanh", "tanh#2")]


def gradients(model, x):
    with debug.Recorder() as recorder:
        recorder.watch(model, backward=True)
        model(x).sum().backward()
    return recorder


def test_watch_records_gradients_through_in_place_modules(torch):
    model, x = network(torch), torch.tensor(X[None], requires_grad=True)
    recorder = gradients(model, x)
    weight = model.fc.weight.detach().numpy()
    y = X @ weight.T + model.fc.bias.detach().numpy()
    through = (1 - np.tanh(np.tanh(y.clip(0))) ** 2) * (1 - np.tanh(y.clip(0)) ** 2)
    before = (1 + through) * (y > 0)
    for name, expected in {
        "tanh.grad_input": through,
        "relu.grad_output": 1 + through,
        "relu.grad_input": before,
        "fc.grad_output": before,
        "fc.grad_input": before @ weight,
        "fc.weight.grad": before.T @ X,
    }.items():
        np.testing.assert_allclose(recorder.get(name).squeeze(), expected, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(x.grad[0], before @ weight, atol=1e-5)


@pytest.mark.parametrize("writes", [False, True])
def test_a_module_that_may_work_in_place_behaves_as_if_unwatched(torch, writes):
    class Double(torch.nn.Module):
        inplace = True

        def forward(self, x):
            return x.mul_(2) + 1 if writes else x

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.double_ = Double()

        def forward(self, x):
            y = x + 1 if writes else x.exp()  # the derivative of exp needs its output unchanged
            return self.double_(y) * y

    x, watched = (torch.tensor(X, requires_grad=True) for _ in range(2))
    expected = Network()(x)
    expected.sum().backward()
    np.testing.assert_array_equal(gradients(Network(), watched).get("(model)"), expected.detach())
    np.testing.assert_allclose(watched.grad, x.grad, rtol=1e-6)


def test_a_model_is_pickled_once_the_recorder_has_closed(torch):
    model = torch.nn.Linear(4, 4)
    with debug.Recorder() as recorder:
        recorder.watch(model)
        with pytest.raises(devaddr.StateError, match="close the recorder"):
            pickle.dumps(model)
    assert b"devaddr" not in pickle.dumps(model)


def test_a_bug_in_the_backward_pass_is_named_at_its_layer(torch):
    good, x = network(torch), torch.tensor(X)
    bad = copy.deepcopy(good)
    bad.tanh.forward = lambda x: x.tanh().detach() + (x - x.detach())
    assert debug.diff(gradients(bad, x), gradients(good, x)).first_divergence == "tanh#2.grad_input"


def test_a_model_that_raises_is_still_watched(torch):
    model = network(torch)
    with debug.Recorder() as recorder:
        recorder.watch(model, backward=True)
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(2, 5))
        model(torch.tensor(X)).sum().backward()
    assert {"fc", "fc.grad_output"} <= set(debug.stats(recorder))


@pytest.mark.filterwarnings("ignore")
def test_mindspore_is_watched_and_its_bfloat16_recorded():
    mindspore = pytest.importorskip("mindspore")
    model = mindspore.nn.SequentialCell(mindspore.nn.Dense(4, 2), mindspore.nn.Tanh())
    with debug.Recorder() as recorder:
        recorder.record(mindspore.Tensor(X).astype(mindspore.bfloat16), "narrow")
        recorder.watch(model, backward=True)
        mindspore.grad(lambda x: model(x).sum(), 0, model.trainable_params())(mindspore.Tensor(X))
    model(mindspore.Tensor(X))
    np.testing.assert_array_equal(recorder.get("narrow"), ROUNDED, strict=True)
    y = np.tanh(X @ model[0].weight.asnumpy().T + model[0].bias.asnumpy())
    expected = {"1": y, "1.grad_output": 1 + 0 * y, "1.grad_input": 1 - y**2, "0.weight.grad": (1 - y**2).T @ X}
    for name, values in expected.items():
        np.testing.assert_allclose(recorder.get(name), values, atol=1e-5, err_msg=name)
    assert "1#2" not in debug.stats(recorder)


def output(script):
    result = run_script(FORK + script, "cpu")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def maxima(run):
    return {name: stats.max for name, stats in debug.stats(run).items()}


@pytest.mark.parametrize("stats_only", [False, True])
def test_a_forked_child_leaves_its_parents_run_alone(stats_only):
    script = f"""
        import pathlib, threading
        recorder = devaddr.debug.Recorder("run", stats_only={stats_only})
        recorder.record(0, "written")
        recorder.get("written")
        reached, gate = threading.Event(), threading.Event()

        def stall(event, args):  # in the middle of a write; the child has the hook, but not the thread
            if event in ("open", "os.rename") and threading.current_thread() is not threading.main_thread():
                if event == "os.rename" or str(args[0]).endswith(".jsonl"):
                    reached.set()
                    gate.wait()

        sys.addaudithook(stall)
        for number in (1, 2, 3):
            recorder.record(number, f"queued{{number}}")
        reached.wait()
        threading.Thread(target=devaddr.debug.stats, args=(recorder,)).start()  # waits with the recorder's lock

        def files():
            return [(path, path.stat().st_size) for path in sorted(pathlib.Path("run").rglob("*"))]

        def child():
            gate.set()
            for call in (lambda: recorder.record(9, "child"), recorder.step, lambda: recorder.get("queued2")):
                try:
                    call()
                except devaddr.StateError as error:
                    print("forked" in str(error))
            print(devaddr.debug.stats(recorder)["written"].max)
            recorder.close()
            devaddr.debug.Recorder("own").record(7, "child")

        before = files()
        in_child(child)
        print(files() == before)
        gate.set()
        recorder.record(4, "later")
    """
    assert output(script) == ["True", "True", "True", "0", "True"]
    assert maxima("run") == {"written": 0, "queued1": 1, "queued2": 2, "queued3": 3, "later": 4}
    assert maxima("own") == {"child": 7}


def test_a_recorder_in_memory_goes_on_in_a_forked_child():
    script = """
        recorder = devaddr.debug.Recorder()
        recorder.record(1, "parent")

        def child():
            recorder.record(2, "child")
            print(recorder.get("parent"), recorder.get("child"))

        in_child(child)
        print(*devaddr.debug.stats(recorder))
    """
    assert output(script) == ["1 2", "parent"]


def test_a_watched_model_runs_unrecorded_in_a_forked_child(torch):
    script = """
        import torch
        model, recorder = torch.nn.Identity(), devaddr.debug.Recorder("run")
        recorder.watch(model)
        in_child(lambda: print(model(torch.tensor(1)).item()))
        model(torch.tensor(2))
    """
    assert output(script) == ["1"] and maxima("run") == {"(model)": 2}


def test_an_exit_without_close_loses_nothing():
    source = """
import atexit, sys, time
atexit.register(lambda: late.record(3, "after devaddr's own handler"))
import devaddr.debug, devaddr.runtime.process
devaddr.runtime.process._EXIT_TIMEOUT = 0  # as if each write took longer than that
sys.addaudithook(lambda event, args: event == "os.rename" and time.sleep(0.03))
late, dropped = devaddr.debug.Recorder("late"), devaddr.debug.Recorder("dropped")
for number in range(3):
    late.record(number, f"x{number}")
    dropped.record(number, f"x{number}")
del dropped
raise SystemExit(5)
"""
    result = run_python("-c", source, device="cpu")
    assert (result.returncode, result.stderr) == (5, "")
    assert maxima("dropped") == {"x0": 0, "x1": 1, "x2": 2}
    assert maxima("late") == maxima("dropped") | {"after devaddr's own handler": 3}


def test_a_write_that_fails_unseen_is_logged_at_exit():
    script = """
        recorder = devaddr.debug.Recorder("run")
        open("run/rank_0/step_0", "w").close()
        recorder.record(1, "x")
    """
    assert "step_0" in run_script(script, "cpu").stderr


def test_errors_print_no_escape_sequence_from_a_name(device):
    name = "w\x1b[2J\x9b"
    held = DeviceAddress.from_host(np.ones(1000), name=name, device=device)
    try:
        with pytest.raises(devaddr.OutOfMemoryError) as full:
            device.set_memory_limit(device=0, spill=False)
    finally:
        device.set_memory_limit()
        held.free()
    Path(f"{name}.npy").write_bytes(b"junk")
    with pytest.raises(devaddr.FileFormatError) as damaged:
        debug.stats(f"{name}.npy")
    for error in (full.value, damaged.value):
        assert str(error).isprintable() and str(error).count(r"w\x1b[2J\x9b") == 1
