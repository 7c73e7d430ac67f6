"""The calls that a framework makes for each operator, on 64 elements on `cpu`, beside PyTorch's nearest call."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import devaddr
from devaddr import DeviceAddress
from devaddr.cli.bench import peers
from devaddr.cli.bench.measure import Call, Case, Options, Result, best_times, check
from devaddr.dtypes import Array

VALUES = np.arange(64, dtype=np.float32).reshape(4, 16)


class Way(NamedTuple):
    call: Call
    expected: Array | None = None  # the values of the call's result, or else of `target`
    target: Any = None


Ways: TypeAlias = dict[str, Way]


def _ours() -> Ways:
    cpu, shape, out = devaddr.device("cpu"), VALUES.shape, np.zeros_like(VALUES)
    a, b, uploaded, copied = (DeviceAddress.from_host(x, device=cpu) for x in (VALUES, VALUES, out, out))
    new_array = _arrays_of_new_shapes()

    def operator() -> None:
        result = DeviceAddress.empty(shape, "float32", device=cpu)
        with devaddr.use(reads=(a, b), writes=(result,)):
            pass

    def use() -> None:
        with a.use(mode="r"):
            pass

    return {
        "operator": Way(operator),
        "use": Way(use),
        "view": Way(lambda: a.view((64,)), VALUES.ravel()),
        "from_host": Way(lambda: DeviceAddress.from_host(VALUES, device=cpu), VALUES),
        "64 elements": Way(lambda: uploaded.sync_host_to_device(VALUES), VALUES, uploaded),
        "download": Way(lambda: a.sync_device_to_host(out), VALUES),
        "copy": Way(lambda: copied.sync_device_to_device(a), VALUES, copied),
        "cast": Way(lambda: a.to(dtype="float16"), VALUES.astype(np.float16)),
        "new shape": Way(lambda: DeviceAddress.from_host(new_array(), "float16", device=cpu), np.ones((2, 2), "f2")),
    }


def _torch() -> Ways:
    import torch

    out, new_array = np.zeros_like(VALUES), _arrays_of_new_shapes()
    a, b, uploaded, copied = (torch.tensor(x) for x in (VALUES, VALUES, out, out))
    return {
        "operator": Way(lambda: torch.add(a, b), 2 * VALUES),
        "use": Way(lambda: torch.neg(a, out=b), -VALUES),
        "view": Way(lambda: a.view((64,)), VALUES.ravel()),
        "from_host": Way(lambda: torch.from_numpy(VALUES).clone(), VALUES),
        "64 elements": Way(lambda: uploaded.copy_(torch.from_numpy(VALUES)), VALUES),
        "download": Way(lambda: torch.from_numpy(out).copy_(a), VALUES),
        "copy": Way(lambda: copied.copy_(a), VALUES),
        "cast": Way(lambda: a.to(torch.float16), VALUES.astype(np.float16)),
        "new shape": Way(lambda: torch.from_numpy(new_array()).to(torch.float16), np.ones((2, 2), "f2")),
    }


def _arrays_of_new_shapes() -> Callable[[], Array]:
    """There are more shapes than any cache of layouts or plans holds."""
    ones = np.ones(81 * 81, np.float32)
    arrays = [ones[: m * n].reshape(m, n) for m, n in itertools.product(range(2, 82), repeat=2)]
    return itertools.cycle(arrays).__next__


def time_calls(ways: Ways, options: Options, repeats: int) -> Result:
    """Each way runs in a loop, so that the clock's own cost does not count."""

    def loop(call: Call) -> None:
        for _ in range(repeats):
            call()

    for who, (call, expected, target) in ways.items():
        result = call()
        if expected is not None:
            check(who, np.asarray(result if target is None else target), expected)
    times = best_times({who: partial(loop, way.call) for who, way in ways.items()}, options)
    ours = times.pop("devaddr")
    return Result(ours / repeats, {who: seconds / repeats for who, seconds in times.items()}, {})


def _case(name: str, options: Options) -> Result:
    ways = {"devaddr": _ours()[name]}
    if "torch" in peers.libraries(options.threads):
        ways["torch"] = _torch()[name]
    return time_calls(ways, options, 1 if options.quick else 1000)


_NAMES = "operator", "use", "view", "from_host", "64 elements", "download", "copy", "cast", "new shape"
CASES: dict[str, Case] = {name: partial(_case, name) for name in _NAMES}
