"""A soak: eight threads use all of devaddr under a tight memory limit, faults, re-entry, forks and Ctrl-C.

    python tests/soak --device cpu --seconds 600

It runs in rounds. After each, every value must be right, every address must be able to move, and once they
are dropped, no memory, thread or descriptor may be left. The seed fixes the choices, but not the schedule.
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import functools
import gc
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings

sys.path.insert(1, os.path.dirname(sys.path[0]))  # the oracle and the helpers of the tests

import support
from actor import LARGE, LIMITS, TINY, Actor, excuse
from bugs import BUGS
from hazards import CtrlC, Faults
from model import Wrong, pattern

import devaddr

THREADS, TENSORS, STREAMS = 8, 32, 4
FAULT_RATES = (0.003, 0.02, 0)  # of each round in turn
ROUND = 60  # seconds, roughly
GROWTH = 32 << 20  # of resident memory after the first third of the run: the C heap's holes, and late kernels


class World:
    """What the threads share."""

    def __init__(self, device, seed, directory):
        self.devices, self.directory, self.random = support.places(device), directory, random.Random(seed)
        self.with_pointers = [each for each in self.devices if support.has_pointers(each)]
        self.counts = collections.Counter()
        self.faults, self.ctrl_c = Faults(self.devices, self.random, self.counts), CtrlC(self.random)
        self.tensors, self.contested, self.streams = [], [], {}
        self.held, self.callbacks, self.deleters = [], set(), set()
        self.beats = {}  # when each running thread last ended an operation

    @contextlib.contextmanager
    def reporting(self):
        try:
            yield
        except KeyboardInterrupt as error:
            if not hasattr(error, "__notes__"):  # a task's failure has its frames there; this one hit a finalizer
                raise
            fail(f"model.Wrong: Ctrl-C became the failure of a task\n{traceback.format_exc()}")
        except Exception:
            fail(traceback.format_exc())


def fail(message):
    print(f"FAILED: {message}", file=sys.stderr, flush=True)
    os._exit(1)


def watch(world, patience):
    while True:
        faulthandler.dump_traceback_later(2 * patience, exit=True)  # in case this thread is stuck too
        time.sleep(patience / 10)
        if time.monotonic() - min(list(world.beats.values()), default=time.monotonic()) > patience:
            faulthandler.dump_traceback()
            fail(f"deadlock: a thread has made no progress for {patience} s")


def listen(world):
    """Whatever reaches no caller must be explained too."""

    class Handler(logging.Handler):
        def emit(self, record):
            with world.reporting():
                if isinstance(record.exc_info[1], KeyboardInterrupt):
                    raise Wrong("Ctrl-C became the failure of a task") from record.exc_info[1]
                if "nothing waited" not in record.getMessage():
                    raise Wrong(record.getMessage()) from record.exc_info[1]
                excuse(record.exc_info[1], also="was freed")

    def unraisable(event):
        if event.exc_type is not KeyboardInterrupt:  # which Python swallows in a finalizer
            fail("".join(traceback.format_exception(event.exc_value)))

    logging.getLogger("devaddr").addHandler(Handler())
    sys.unraisablehook = unraisable
    warnings.simplefilter("error")
    # Ctrl-C between an `open` and its `with` leaves the file to its last reference. Descriptors are counted anyway.
    warnings.filterwarnings("ignore", "unclosed file", ResourceWarning)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)


def run_round(world, seconds, fault_rate):
    calm = Actor(world, world.random)
    calm.limit(LIMITS[0])
    world.streams = {device: [device.stream() for _ in range(STREAMS)] for device in world.devices}
    world.tensors = [calm.blank() for _ in range(TENSORS)]
    world.contested = [
        calm.insist(devaddr.DeviceAddress.from_host, pattern(shape, 0).astype("float32"), device=calm.device)
        for shape in (TINY, LARGE)
    ]
    stop, deadline = threading.Event(), time.monotonic() + seconds

    def act(seed, ctrl_c=None):
        actor = Actor(world, random.Random(seed), ctrl_c)
        with world.reporting():
            while (now := time.monotonic()) < deadline:
                world.beats[threading.get_ident()] = now
                actor.step()
        world.beats.pop(threading.get_ident(), None)

    threads = [threading.Thread(target=act, args=(world.random.random(),)) for _ in range(THREADS - 1)]
    threads.append(threading.Thread(target=world.ctrl_c.press_until, args=(stop,)))
    world.faults.rate = fault_rate
    for thread in threads:
        thread.start()
    act(world.random.random(), world.ctrl_c)
    stop.set()
    for thread in threads:
        thread.join()
    world.faults.rate = 0
    world.beats["the checks"] = time.monotonic()
    check_round(world, calm)
    world.beats.clear()


def check_round(world, calm):
    def quiet():
        gc.collect()
        return not world.callbacks and all(calm.attempt(device.synchronize).succeeded for device in world.devices)

    def evict():
        return calm.attempt(calm.limit, 0)

    def left():
        quiet()
        for device in world.devices:
            calm.attempt(device.empty_cache)
        return [device.memory_stats() for device in world.devices if any(support.held(device.memory_stats()))]

    expect(quiet, "a callback was never called")
    expect(lambda: quiet() and evict().succeeded, lambda: f"cannot evict: {evict().message}")
    for tensor in world.tensors:
        calm.verify(tensor)
    tensor = world.tensors = world.contested = None
    calm.device.set_memory_limit()
    expect(lambda: not left(), lambda: f"memory is left: {left()}")
    expect(lambda: not world.deleters, "a deleter was never called")
    expect(lambda: all(array.flags.writeable for array in world.held), "an array stayed read-only")
    expect(lambda: signal.getsignal(signal.SIGINT) is world.ctrl_c, "the handler of SIGINT was not put back")
    expect(lambda: not any(name.endswith(".tmp") for name in os.listdir(world.directory)), "a draft file is left")
    world.held.clear()
    world.streams.clear()


def expect(condition, problem, patience=10):
    """Background threads may need a moment."""
    deadline = time.monotonic() + patience
    while not condition():
        if time.monotonic() > deadline:
            raise Wrong(problem() if callable(problem) else problem)
        time.sleep(0.05)


def clear_bounded_caches():
    """Random views take minutes to fill the caches of layouts and plans, which until then would look like a leak."""
    lru_cache = type(functools.cache(id))
    for cache in gc.get_objects():
        if type(cache) is lru_cache and cache.__module__.startswith("devaddr.") and cache.cache_info().maxsize:
            cache.cache_clear()


def footprint():
    clear_bounded_caches()
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), len(gc.get_objects())


def soak(world, seconds):
    rounds = max(round(seconds / ROUND), len(FAULT_RATES) if seconds >= 3 else 1)
    warming = max(rounds // 3, 1)  # plans and kernels are still being made
    threads, descriptors, warm = threading.active_count(), footprint()[2], None
    for number in range(rounds):
        run_round(world, seconds / rounds, FAULT_RATES[number % len(FAULT_RATES)])
        expect(lambda: threading.active_count() <= threads, lambda: f"threads are left: {threading.enumerate()}")
        resident, tasks, files, objects = now = footprint()
        print(f"round {number + 1}: {resident >> 20} MiB, {tasks} threads, {files} descriptors, {objects} objects")
        warm = tuple(map(max, now, warm or now)) if number < warming else warm
        if files > descriptors + len(world.devices):  # each device keeps its spill file
            raise Wrong(f"descriptors have grown from {descriptors} to {files}")
        if resident > warm[0] + GROWTH or tasks > warm[1] + 1 or objects > warm[3] * 1.25:
            raise Wrong(f"memory, threads or objects have grown from {warm} to {now}")
        sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default=None)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=120, help="seconds without progress that count as deadlock")
    parser.add_argument("--plant", choices=BUGS, help="put a bug into devaddr, which the soak must find")
    options = parser.parse_args()
    faulthandler.enable()
    devaddr.formats()  # which imports tomllib: CPython's imports are not safe against Ctrl-C
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(-8, 1)  # one arena: glibc trims no other, and each would keep some megabytes
    sys.setswitchinterval(2e-4)
    with tempfile.TemporaryDirectory(prefix="devaddr-soak-") as directory:
        world = World(devaddr.device(options.device), options.seed, directory)
        listen(world)
        threading.Thread(target=watch, args=(world, options.patience), daemon=True).start()
        if options.plant:
            BUGS[options.plant].plant()
        with world.reporting():
            soak(world, options.seconds)
    faulthandler.cancel_dump_traceback_later()
    print("passed:", ", ".join(f"{count} {name}" for name, count in sorted(world.counts.items())))


main()
