"""Drivers and GPUs that differ from the usual, and the state that CUDA keeps for other libraries."""

import ctypes
from types import SimpleNamespace

import pytest
from support import assert_holds, need_cuda, need_simulator, places, run_script, settled

import devaddr
from devaddr import DeviceAddress
from devaddr.backends import cuda


def output(script, device):
    result = run_script(script, device)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_a_driver_from_before_cuda_12_is_called_too_old(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(cuInit=None, cuGetProcAddress=None))
    with pytest.raises(devaddr.DeviceError, match="too old"):
        cuda.load()


def test_the_callers_context_stays_current_even_after_ctrl_c(device, monkeypatch):
    need_cuda(device)
    from cuda.bindings import driver

    def interrupted(context):
        monkeypatch.undo()
        driver.cuCtxSetCurrent(context)
        raise KeyboardInterrupt

    address = DeviceAddress.from_host([1, 2], device=device)
    _, theirs = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGetCount()[1] - 1)
    for context in (theirs, driver.CUcontext(0)):
        driver.cuCtxSetCurrent(context)
        assert_holds(address, [1, 2])
        assert int(driver.cuCtxGetCurrent()[1]) == int(context)
        monkeypatch.setattr(driver, "cuCtxSetCurrent", interrupted)
        with pytest.raises(KeyboardInterrupt):
            DeviceAddress.from_pointer(256, (1,), "int8", device=device)
        assert int(driver.cuCtxGetCurrent()[1]) == int(context)


def test_a_size_that_the_driver_will_not_pin_is_out_of_memory(device, monkeypatch):
    need_cuda(device)
    from cuda.bindings import driver

    settled(device)
    monkeypatch.setattr(driver, "cuMemHostAlloc", lambda *_: (driver.CUresult.CUDA_ERROR_INVALID_VALUE, None))
    with pytest.raises(devaddr.OutOfMemoryError):
        device.pinned_empty((64 << 20,), "uint8")


def test_a_gpu_that_nvrtc_dropped_and_that_refuses_pools_still_works(device):
    need_simulator(device)
    script = """
        import ctypes, warnings
        from cuda.bindings import nvrtc
        nvrtc.nvrtcVersion, nvrtc.nvrtcGetSupportedArchs = lambda: (0, 13, 0), lambda: (0, [1000])
        ctypes.CDLL("libcuda.so.1").cudasimFail(b"cuMemPoolCreate", 1, 801)
        with warnings.catch_warnings(record=True, action="always") as caught:
            print(np.asarray(DeviceAddress.from_host([1.5, 2]).to(dtype="int8")))
        print(*(warning.message for warning in caught))
    """
    values, warning = output(script, device)
    assert values == "[1 2]" and "converting on the host" in warning and "sm_1000 and later" in warning


def test_gpus_that_copy_to_each_other_leave_their_pools(device):
    need_simulator(device)
    if len(places(device)) < 3:
        pytest.skip("needs two GPUs")
    script = """
        import ctypes
        from cuda.bindings import driver
        calls = ctypes.CDLL("libcuda.so.1").cudasimCalls
        print(np.asarray(DeviceAddress.from_host([1, 2], device="cuda:0").to("cuda:1")))
        pooled = calls(b"cuMemAllocFromPoolAsync")
        for name in ("cuda:0", "cuda:1"):
            DeviceAddress((4 << 20,), "uint8", device=name).ptr
        left = calls(b"cuMemAllocFromPoolAsync") == pooled
        print(left or not driver.cuDeviceCanAccessPeer(1, 0)[1], calls(b"cuMemPoolSetAccess"))
    """
    assert output(script, device) == ["[1 2]", "True 0"]
