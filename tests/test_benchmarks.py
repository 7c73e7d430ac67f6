"""The suites of tests/benchmarks, at tiny sizes."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import devaddr
from devaddr import DeviceAddress, cli, engine

BENCHMARKS = Path(__file__).parent / "benchmarks"
PROGRAM = runpy.run_path(str(BENCHMARKS))


@pytest.fixture
def run(capsys, monkeypatch):
    def run(line):
        status = PROGRAM["main"]([*line.split(), "--json"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out, parse_constant=pytest.fail)["suites"]

    monkeypatch.syspath_prepend(BENCHMARKS)
    threads = engine.num_threads()
    yield run
    devaddr.set_num_threads(threads)


@pytest.mark.parametrize("suite", PROGRAM["SUITES"])
def test_devaddr_bench_says_where_a_suite_is(suite, capsys):
    assert cli.main(["bench", "engine", suite]) == 2
    assert f"`python tests/benchmarks {suite}`" in capsys.readouterr().err


def test_the_directory_runs_as_a_program():
    result = run_python(BENCHMARKS, "sharing", "--quick", "--case", "1 image", "--json", device="cpu")
    assert result.returncode == 0, result.stderr
    assert list(json.loads(result.stdout)["suites"]["sharing"]["cases"]) == ["1 image"]


def test_the_dumps_suite_checks_its_results(run):
    cases = run("dumps --quick --device cpu")["dumps"]["cases"]
    assert list(cases) == ["dump", "diff_passing", "diff_failing", "many_tensors"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_scaling_suite_sees_a_temporary(run, device, monkeypatch):
    upload = DeviceAddress.sync_host_to_device

    def wasteful(*args, **kwargs):
        np.ones(64 << 20, np.uint8)
        upload(*args, **kwargs)

    monkeypatch.setattr(DeviceAddress, "sync_host_to_device", wasteful)
    cases = run(f"scaling --quick --case 400 --device {device}")["scaling"]["cases"]
    assert cases["400MiB/download"]["figures"]["extra MiB"] < 32 < cases["400MiB/upload"]["figures"]["extra MiB"]


def test_the_async_suite_runs_the_chosen_cases(run, device):
    suites = run(f"--quick --case batch --case hold --device {device}")
    assert {name: list(suite["cases"]) for name, suite in suites.items()} == {
        "async": ["batch_to_device", "batch_to_host", "batch_to_host_apart", "hold"]
    }


def test_the_sweep_names_its_worst_ten(run):
    suites = run("sweep shapes --quick")
    assert len(suites["shapes"]["cases"]) == 24
    for case in suites["sweep"]["cases"].values():
        leads = [float(note.partition("x")[0]) for note in case["notes"]]
        assert len(leads) == 10 and leads == sorted(leads) and case["figures"]["cases"] > 150
