"""Bugs to plant in devaddr, each with the complaint that the soak must then make.

`python tests/soak/bugs.py [NAME...]` soaks once with each, and fails if one is missed or blamed on something else.
"""

import os
import re
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import devaddr
from devaddr import _core
from devaddr.runtime import offload, operation, signals, spill, waiting
from devaddr.transfer import transfer

_kept = []


class Bug(NamedTuple):
    plant: Callable[[], object]
    complaint: str
    seconds: float = 3  # of the soak: the checks at the end of a round need three rounds


def _sometimes(owner, name, wrong):
    """Replace every fifth call of a method."""
    right, calls = getattr(owner, name), iter(range(1 << 62))
    setattr(owner, name, lambda *args: (wrong if next(calls) % 5 == 4 else right)(*args))


def _wait_for_moves_only():
    """A copy that raced with a move would crash, and so show nothing about the soak's model."""
    moves, start = weakref.WeakValueDictionary(), offload.Move.start

    def wait_turn(self):
        fences = {move.fence for reference in moves.valuerefs() if (move := reference())}
        for earlier in fences.intersection(self.fence.after):
            waiting.wait(earlier, own=self.fence)

    offload.Move.start = lambda self, *args: start(moves.setdefault(id(self), self), *args)
    transfer.Transfer.wait_turn = wait_turn


def _pin_for_good(self):
    _kept.append(other := _core.Operation(None))
    other.pin(self.accesses()[0][0])


def _keep_a_block(self):
    _kept.append(self.accesses()[0][0].device.scratch.allocate(1))


def _start_a_thread(_):
    threading.Thread(target=time.sleep, args=(1e6,), daemon=True).start()


def _also(owner, name, extra):
    right = getattr(owner, name)
    _sometimes(owner, name, lambda self, *args: (extra(self), right(self, *args)))


BUGS = {
    "no-ordering": Bug(_wait_for_moves_only, "wrong (values|bytes)", 30),
    "no-deferral": Bug(
        lambda: setattr(signals, "_replace_handlers", lambda _: None),
        "deadlock: a thread|Ctrl-C became",  # an operation is left half issued, or takes the interrupt for its failure
        30,
    ),
    "fork-reuses-space": Bug(
        lambda: setattr(spill.Children, "before_fork", lambda _: None), "child's offloaded data was overwritten", 60
    ),
    "leaked-pin": Bug(lambda: _also(offload.Move, "run", _pin_for_good), "cannot evict"),
    "leaked-block": Bug(lambda: _also(offload.Move, "run", _keep_a_block), "memory is left"),
    "leaked-descriptor": Bug(lambda: _sometimes(os, "close", lambda _: None), "descriptors have grown"),
    "leaked-thread": Bug(lambda: _sometimes(devaddr.Device, "empty_cache", _start_a_thread), "threads are left"),
    "leaked-memory": Bug(
        lambda: _sometimes(devaddr.Device, "empty_cache", lambda _: _kept.append(b"x" * (64 << 20))), "have grown from"
    ),
    "lost-wakeup": Bug(
        lambda: _sometimes(operation.Operation, "end", lambda self, *_: _kept.append(self)), "deadlock: a thread"
    ),
}


def main(names):
    for name in names or BUGS:
        options = "--device", "cpu", "--seconds", str(BUGS[name].seconds), "--patience", "15", "--plant", name
        done = subprocess.run([sys.executable, os.path.dirname(__file__), *options], capture_output=True, text=True)
        verdict = done.stderr.rpartition("FAILED: ")[2] if done.returncode == 1 else ""
        complaints = re.findall(r"^(?:model\.Wrong: |deadlock: a thread).*", done.stderr.replace("FAILED: ", ""), re.M)
        if not verdict or not any(re.search(BUGS[name].complaint, line) for line in complaints):
            sys.exit(
                f"{name} was not caught as {BUGS[name].complaint!r}; status {done.returncode}:\n{done.stderr[-3000:]}"
            )
        print(f"{name}: {complaints[0]:.150}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
