"""Exit and `fork`, with work pending."""

import oracle
import pytest
from support import has_pointers, need_cuda, run_python, run_script

FORK = """
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads

        def in_child(function):
            sys.stdout.flush()
            if not (pid := os.fork()):
                function()
                sys.exit()
            assert os.waitpid(pid, 0)[1] == 0
"""


def output(script, device):
    result = run_script(script, device)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_exit_finishes_pending_copies_and_their_callbacks(device):
    script = """
        import threading
        address, stream = DeviceAddress((1 << 22,), "int32"), device.stream()
        export, pinned = EXPORT, device.pinned_empty((1 << 22,), "int32")
        gate = DeviceAddress.from_host([0], device="cpu")
        opened = threading.Event()

        def hold_until_exit():
            with gate.use():
                opened.set()
                threading.main_thread().join()

        threading.Thread(target=hold_until_exit, daemon=True).start()
        opened.wait()
        stream.wait(gate.async_device_to_host())
        address.async_host_to_device(np.full(1 << 22, 7, "int32"), stream=stream, hold=True)
        address.async_device_to_host(pinned).add_done_callback(lambda task: print(task.wait().min()))
        print("leaving")
    """
    script = script.replace("EXPORT", "address.__dlpack__()" if has_pointers(device) else "None")
    assert output(script, device) == ["leaving", "7"]


def test_a_failure_that_nobody_saw_is_logged_at_exit(device):
    script = """
        address = DeviceAddress((1,), "int8")
        task = address.async_host_to_device([300], overflow="raise")
    """
    result = run_script(script, device)
    assert result.returncode == 0 and result.stderr.count("nothing waited for it: 300 at index") == 1


def test_a_forked_child_works_on_cpu_and_is_refused_on_a_driver(device):
    script = """
        on_cpu, on_device = DeviceAddress((1 << 20,), "int32", device="cpu"), DeviceAddress.from_host([1, 2])
        on_cpu.async_host_to_device(np.full(1 << 20, 7, "int64"))
        on_device.async_device_to_host().wait()

        def child():
            print(on_cpu.async_device_to_host().wait(60).min())
            on_cpu.async_host_to_device(np.zeros(1 << 20, "int32")).wait(60)
            for read in (on_device.sync_device_to_host, lambda: on_device.async_device_to_host().wait(60)):
                try:
                    print(read())
                except devaddr.DeviceError as error:
                    print("spawn" in str(error))

        in_child(child)
        print(np.asarray(on_cpu).min(), np.asarray(on_device))
    """
    in_child = "[1 2]" if device == "cpu" else "True"
    assert output(FORK + script, device) == ["7", in_child, in_child, "7 [1 2]"]


def test_a_forked_child_never_touches_its_parents_pinned_memory(device):
    need_cuda(device)
    script = """
        away, here = (DeviceAddress.from_host([1, 2]) for _ in range(2))
        away.offload().wait()
        here.async_host_to_device([3, 4]).wait()
        pinned = device.pinned_empty((1,), "int8")

        def child():
            writes = away.sync_host_to_device, here.async_host_to_device
            others = lambda shape: device.pinned_empty(shape, "int8"), lambda _: away.sync_device_to_host()
            for call in writes + others:
                try:
                    call([5, 6])
                except devaddr.DeviceError as error:
                    print("spawn" in str(error))

        in_child(child)
    """
    assert output(FORK + script, device) == ["True"] * 4


def test_work_that_a_fork_cuts_short_fails_in_the_child_and_ends_in_the_parent():
    script = """
        import threading
        address, source = DeviceAddress.from_host([1, 2]), np.array([3, 4])
        opened, leave = threading.Event(), threading.Event()

        def keep_open():
            with address.use(mode="r"):
                opened.set()
                leave.wait()

        threading.Thread(target=keep_open).start()
        opened.wait()
        task = address.async_host_to_device(source, hold=True)

        def child():
            for call in (task.wait, address.sync_device_to_host):
                try:
                    call()
                except devaddr.StateError as error:
                    print("forked" in str(error))
            address.async_host_to_device([5, 6])
            print(np.asarray(address))

        in_child(child)
        leave.set()
        print(np.asarray(address))
    """
    assert output(FORK + script, "cpu") == ["True", "True", "[5 6]", "[3 4]"]


def test_a_forked_child_keeps_offloaded_data_that_its_parent_frees():
    script = """
        kept, moving = (DeviceAddress.from_host(np.full(5000, value)) for value in (1, 2))
        kept.offload("file").wait()
        readable, writable = os.pipe()
        with moving.use():
            moving.offload()  # still pending at the fork
            pid = os.fork()
        if not pid:
            os.read(readable, 1)
            moving.sync_host_to_device(np.full(5000, 4))
            print(np.asarray(kept).sum(), np.from_dlpack(moving).sum())
            sys.exit()
        kept.free()
        other = DeviceAddress.from_host(np.full(5000, 3))
        other.offload("file").wait()
        os.write(writable, b"!")
        assert os.waitpid(pid, 0)[1] == 0
    """
    assert output(FORK + script, "cpu") == ["5000 20000"]


def test_many_checkpoints_do_not_use_up_the_descriptors(tmp_path):
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        path = {str(tmp_path / "one.safetensors")!r}
        devaddr.save_weights(path, dict(w=DeviceAddress.from_host([1])))
        print(sum(np.asarray(weights["w"])[0] for weights in [devaddr.load_weights(path) for _ in range(100)]))
    """
    assert output(script, "cpu") == ["100"]


def test_a_first_transfer_imports_nothing_for_files_or_batches():
    code = """
        import sys, numpy, traceback  # the last imports pathlib, from Python 3.15 on
        before = set(sys.modules)
        import devaddr
        devaddr.DeviceAddress.from_host([1.0], "float16", "NC1HWC0", device="cpu").sync_device_to_host()
        slow = "json pathlib logging tempfile asyncio ml_dtypes xxhash devaddr.files devaddr.batch".split()
        print([name for name in slow if name in set(sys.modules) - before], devaddr.load_weights.__module__)
    """
    assert oracle.run_python(code).strip() == "[] devaddr"


def test_forks_beside_threads_that_spill_lose_nothing_on_either_side(tmp_path):
    script = f"""
        import threading
        sys.setswitchinterval(1e-5)
        device.set_memory_limit(device=256 << 10, host=0, directory={str(tmp_path)!r})
        stop = threading.Event()

        def spill(first):
            addresses = [DeviceAddress.from_host(np.full(8192, first + i)) for i in range(8)]
            assert [set(np.asarray(each).tolist()) for each in addresses] == [{{first + i}} for i in range(8)]

        def keep_spilling(first):
            while not stop.is_set():
                spill(first)

        threads = [threading.Thread(target=keep_spilling, args=(100 * i,)) for i in range(3)]
        for thread in threads:
            thread.start()
        try:
            for _ in range(30):
                in_child(lambda: (spill(-50), os._exit(0)))
        finally:
            stop.set()
    """
    assert output(FORK + script, "cpu") == []


def test_the_spill_space_of_children_that_have_ended_comes_back(tmp_path):
    script = f"""
        device.set_memory_limit(directory={str(tmp_path)!r})
        kept = []
        for epoch in range(8):
            kept.append(DeviceAddress.from_host([epoch]))
            work = DeviceAddress.from_host(np.full(1 << 20, epoch, "uint8"))
            kept[-1].offload("file").wait(), work.offload("file").wait()
            in_child(lambda: os._exit(int(np.asarray(work).max() != epoch)))
            work.free()
        device.empty_cache()
        links = [f"/proc/self/fd/{{fd}}" for fd in range(3, 64)]
        sizes = [os.stat(link).st_size for link in links if {str(tmp_path)!r} in os.path.realpath(link)]
        print(len(sizes), sum(sizes) < 3 << 20, np.concatenate(kept))
    """
    assert output(FORK + script, "cpu") == ["1 True [0 1 2 3 4 5 6 7]"]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_multiprocessing_finishes_its_copies_and_callbacks(method, tmp_path):
    (tmp_path / "main.py").write_text(f"""if True:
        import multiprocessing, time, numpy as np, devaddr

        def child():
            source = devaddr.DeviceAddress.from_host(np.ones(1 << 22, "float16"))
            source.offload("file")
            task = source.async_device_to_host(dtype="float32")
            task.add_done_callback(lambda task: (time.sleep(0.1), print(int(task.wait().sum()), flush=True)))

        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=child).start()
    """)
    result = run_python(tmp_path / "main.py", device="cpu")
    assert (result.stdout, result.stderr) == ("4194304\n", "")


def test_exit_does_not_wait_for_a_daemon_thread_that_never_stops(device):
    script = """
        import threading, time
        address, source, started = DeviceAddress(1 << 18, "float32"), np.ones(1 << 18, "float32"), threading.Event()

        def feed():
            while True:
                address.async_host_to_device(source, hold=True).add_done_callback(lambda _: started.set())

        threading.Thread(target=feed, daemon=True).start()
        print(started.wait(60))
    """
    assert output(script, device) == ["True"]


def test_work_ends_when_no_thread_can_start():
    script = """
        import threading

        def refuse(thread):
            raise RuntimeError("can't start new thread")

        threading.Thread.start = refuse
        address = DeviceAddress.from_host(np.ones(1 << 20))
        address.offload("file").add_done_callback(lambda _: print(address.location))
        with address.use():
            task = address.offload()
        try:
            task.wait(30)
        except devaddr.StateError as error:
            print(str(error).partition(":")[0])
        print(address.async_device_to_host().wait(30).sum())
    """
    assert output(script, "cpu") == ["file", "deadlock", "1048576.0"]


@pytest.mark.parametrize("hazard", ["the first spill", "Ctrl-C"])
def test_a_child_keeps_offloaded_data_whatever_happens_within_the_fork(hazard):
    script = f"""
        import os, signal, sys, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        sys.unraisablehook = lambda event: None

        def spill():
            thread = threading.Thread(target=lambda: address.offload("file").wait())
            thread.start(), thread.join()

        os.register_at_fork(before=spill)  # it runs after devaddr's
        import numpy as np, devaddr
        address, gate = (devaddr.DeviceAddress.from_host(np.ones(1 << 20, "uint8"), device="cpu") for _ in "ab")
        with gate.use():
            if {hazard == "Ctrl-C"}:
                spill()
                thread = threading.Thread(target=gate.async_device_to_host)  # which the fork will wait for
                thread.start(), thread.join()
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            overwritten, tell = os.pipe()
            if not (pid := os.fork()):
                os.read(overwritten, 1)
                print(np.asarray(address).max(), flush=True)
                os._exit(0)
        address.free()
        (other := devaddr.DeviceAddress.from_host(np.full(1 << 20, 2, "uint8"), device="cpu")).offload("file").wait()
        os.write(tell, b"x"), os.waitpid(pid, 0)
    """
    assert oracle.run_python(script) == "1"


def test_exit_finishes_the_copies_of_a_later_exit_handler():
    script = """
        import atexit
        atexit.register(lambda: address.async_device_to_host().add_done_callback(lambda task: print(task.wait()[0])))
        import devaddr
        address = devaddr.DeviceAddress((1 << 25,), "uint8", device="cpu", location="file")
    """
    assert oracle.run_python(script) == "0"


def test_no_operation_imports_a_module(device):
    """A finalizer that holds the import lock may be waiting for that operation."""
    script = """
        import sys, threading
        address, other = (DeviceAddress.from_host(np.ones((8, 9), "float32")) for _ in "ab")
        other.index_copy(address, src_index=range(8)).wait()  # a GPU's compiler
        importers = set()
        sys.addaudithook(lambda event, args: event == "import" and importers.add(threading.current_thread().name))
        address.offload("file").wait()
        address[:, ::2].fill(2).wait()
        address.index_copy(other, dst_index=[5, 1], src_index=[0, 0]).wait()
        devaddr.batch_copy([address[0], other[1]], [other[2], address[3]]).wait()
        address.prefetch().wait()
        print(importers)
    """
    assert output(script, device) == ["{'MainThread'}"]
