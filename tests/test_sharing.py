"""Addresses that several processes share, and pickles whose bytes travel out of band."""

import os
import pickle
import signal
import subprocess
import sys
import textwrap
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from support import PATIENCE, assert_holds, background, eventually, held_stream, ramp, run_python, still_running

import devaddr
from devaddr import DeviceAddress


def passed_on(address):
    """What another process would receive."""
    return pickle.loads(ForkingPickler.dumps(address))


def segments(pid="self"):
    with open(f"/proc/{pid}/maps") as maps:
        return maps.read().count("memfd:devaddr")


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_two_processes_see_the_same_bytes(method, tmp_path):
    (tmp_path / "main.py").write_text(f"""if True:
        import multiprocessing, numpy as np
        from devaddr import DeviceAddress

        def work(given, part, queue, done):
            part[0] = 7
            made = DeviceAddress.from_host([1.5, 2.5], shared=True, name="made")
            queue.put((made, given, DeviceAddress.from_host([3], device="cpu")))
            done.wait()
            print(np.asarray(made).tolist())

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            mine, queue, done = DeviceAddress(3, "int8", shared=True), context.Queue(), context.Event()
            worker = context.Process(target=work, args=(mine, mine[1:], queue, done))
            worker.start()
            made, back, plain = queue.get()
            made[0] = back[2] = -1
            print(made.name, np.asarray(mine).tolist(), np.asarray(plain).tolist(), flush=True)
            done.set(), worker.join()
            print(np.asarray(made).tolist())
    """)
    done = run_python(tmp_path / "main.py", device="cpu")
    assert (done.stdout, done.stderr) == ("made [0, 7, -1] [3]\n[-1.0, 2.5]\n[-1.0, 2.5]\n", "")


@pytest.mark.parametrize(("dtype", "format"), [("float32", "DefaultFormat"), ("int4", "FRACTAL_NZ"), ("int4", "ND")])
def test_a_view_is_handed_over_as_that_view(dtype, format):
    values = (ramp((20, 70), "int8") % 7).astype(dtype)
    base = DeviceAddress.from_host(values, format=format, shared=True)
    assert passed_on(base).format == format
    for index in np.s_[3], np.s_[::-3, 5:69:2], np.s_[1, 1:4], np.s_[:0]:
        received = passed_on(base[index])
        assert_holds(received, values[index])
        received[...] = values[index] = -2
        assert_holds(base, values)
    with pytest.raises(devaddr.StateError, match="read-only"):
        passed_on(base[0].broadcast_to((2, 70))).fill(0)


def test_pending_work_ends_before_the_hand_over():
    address = DeviceAddress.empty(4, "int32", shared=True)
    with held_stream(address.device) as stream:
        address.fill(3, stream=stream)
        received = background(passed_on, address)
        assert still_running(received)
    assert_holds(received.result(PATIENCE), 3)


def test_a_plain_pickle_copies_and_the_memory_goes_with_its_last_address():
    before = segments(), len(os.listdir("/proc/self/fd"))
    address = DeviceAddress.from_host(ramp(3), shared=True)
    copy = pickle.loads(pickle.dumps(address))
    address.fill(0).wait()
    assert_holds(passed_on(copy), ramp(3))
    assert segments() == before[0] + 1
    address.free()
    assert eventually(lambda: (segments(), len(os.listdir("/proc/self/fd"))) <= before)


def test_nothing_is_left_after_a_kill(tmp_path):
    script = """
        import sys, devaddr
        address = devaddr.DeviceAddress(1 << 20, "uint8", shared=True)
        address.fill(1).wait()
        print(flush=True), sys.stdin.read()
    """
    before = os.listdir("/dev/shm")
    command, pipes = [sys.executable, "-c", textwrap.dedent(script)], {"stdin": -1, "stdout": -1}
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes) as process:
        process.stdout.readline()
        with open(f"/proc/{process.pid}/maps") as maps:
            assert "/memfd:devaddr (deleted)" in maps.read()
        process.send_signal(signal.SIGKILL)
    assert not os.listdir(tmp_path) and not [
        name for name in set(os.listdir("/dev/shm")) - set(before) if "dev" in name
    ]


def test_an_address_whose_sender_has_ended_says_so():
    script = "import sys, devaddr, multiprocessing.reduction as r\n"
    script += "print(bytes(r.ForkingPickler.dumps(devaddr.DeviceAddress(1, 'int8', shared=True))).hex())"
    with pytest.raises(devaddr.StateError, match="ended before"):
        pickle.loads(bytes.fromhex(run_python("-c", script, device="cpu").stdout))


def test_what_cannot_be_shared_is_refused(device):
    with pytest.raises(devaddr.DTypeError, match="string"):
        DeviceAddress.from_host(["a"], shared=True)
    with pytest.raises(devaddr.ArgumentError, match="offloaded"):
        DeviceAddress(1, "int8", shared=True, location="host")
    with pytest.raises(devaddr.StateError, match="shared between processes"):
        DeviceAddress(1, "int8", shared=True).offload()
    with pytest.raises(devaddr.OutOfMemoryError):
        DeviceAddress(1 << 60, "int8", shared=True)
    if device != "cpu":
        with pytest.raises(devaddr.DeviceError, match="only an address on cpu"):
            DeviceAddress(1, "int8", device=device, shared=True)


def test_protocol_5_gives_the_bytes_out_of_band(device):
    address, buffers = DeviceAddress.from_host(ramp((100, 50)), "float16", "FRACTAL_NZ", device=device), []
    stream = pickle.dumps(address, 5, buffer_callback=buffers.append)
    assert len(stream) < 600 and [bytes(buffer) for buffer in buffers] == [address.read_bytes()]
    address.fill(0).wait()
    for given in buffers, [bytearray(buffers[0])]:
        assert_holds(pickle.loads(stream, buffers=given), ramp((100, 50)))
    assert_holds(pickle.loads(pickle.dumps(address, 5)), 0)
