"""Fixed costs: a tiny transfer, and the start of a process."""

from __future__ import annotations

import subprocess
import sys
from functools import partial

import numpy as np

from devaddr import DeviceAddress
from devaddr.cli.bench import peers
from devaddr.cli.bench.measure import Case, Options, Result, best_times, check
from devaddr.errors import Error

_FIRST_TRANSFER = """
import devaddr, numpy
values = numpy.arange(64, dtype="float32")
if devaddr.DeviceAddress.from_host(values, device={!r}).read_bytes() != values.tobytes():
    raise SystemExit("devaddr gave a wrong result")
"""


def tiny_upload(options: Options) -> Result:
    """Each way has its own loop, so that neither the clock nor a wrapper counts."""
    values, repeats = np.arange(64, dtype=np.float32), range(1 if options.quick else 1000)
    address = DeviceAddress(values.shape, values.dtype, device="cpu")

    def ours() -> None:
        for _ in repeats:
            address.sync_host_to_device(values)

    ours()
    check("devaddr", address.sync_device_to_host(), values)
    ways = {"devaddr": ours}
    if "torch" in peers.libraries(options.threads):
        import torch

        tensor = torch.zeros(values.shape)

        def theirs() -> None:
            for _ in repeats:
                tensor.copy_(torch.from_numpy(values))

        theirs()
        check("torch", tensor.numpy(), values)
        ways["torch"] = theirs
    times = {name: seconds / len(repeats) for name, seconds in best_times(ways, options).items()}
    return Result(times.pop("devaddr"), times, {})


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
    "64 elements": tiny_upload,
    "start on cpu": partial(start, device="cpu"),
    "start on device": partial(start, device=None),
}
