"""Fixed costs: the calls of calls.py, and the start of a process."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

from devaddr.cli.bench import calls
from devaddr.cli.bench.measure import Case, Options, Result, best_times
from devaddr.errors import Error

_FIRST_TRANSFER = """
import devaddr, numpy
values = numpy.arange(64, dtype="float32")
if devaddr.DeviceAddress.from_host(values, device={!r}).read_bytes() != values.tobytes():
    raise SystemExit("devaddr gave a wrong result")
"""


def start(options: Options, device: str | None) -> Result:
    scripts = {"devaddr": _FIRST_TRANSFER.format(device or options.device), "import numpy": "import numpy"}
    times = best_times({name: partial(_python, script) for name, script in scripts.items()}, options)
    ours = times.pop("devaddr")
    return Result(ours, {}, times, {"ms more": (ours - times["import numpy"]) * 1e3})


def _python(script: str) -> None:
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        raise Error(done.stderr.strip().rpartition("\n")[2] or f"Python ended with status {done.returncode}")


CASES: dict[str, Case] = {
    **calls.CASES,
    "start on cpu": partial(start, device="cpu"),
    "start on device": partial(start, device=None),
}
