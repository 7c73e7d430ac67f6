"""NVRTC, the optional run-time compiler: whether it can serve this driver, and compiling with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import nvrtc

from devaddr.backends.cuda.driver import call, cu
from devaddr.errors import DeviceError


def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if it is not installed."""
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except (RuntimeError, OSError):
        return None
    return major, minor


def unusable() -> str | None:
    """Why kernels cannot be compiled for this driver, and the remedy; None if they can."""
    driver, found = call(cu.cuDriverGetVersion) // 1000, version()
    if driver < 12:
        return f"the driver supports CUDA {driver}; kernels need CUDA 12 (driver 525) and devaddr[cuda12]"
    remedy = f"pip install 'devaddr[cuda{min(driver, 13)}]'"
    if found is None:
        return f"NVRTC is not installed; {remedy}"
    if found[0] > driver:
        return f"NVRTC {found[0]}.{found[1]} is newer than the driver, which supports CUDA {driver}; {remedy}"
    return None


def compile(source: str, headers: Mapping[str, str], macros: Mapping[str, object], capability: int) -> bytes:
    """An image that a GPU of this compute capability (90 for 9.0) can load. Needs no driver.

    A cubin where possible, because a driver refuses PTX from a later minor version than its own.
    """
    known = _call(nvrtc.nvrtcGetSupportedArchs)
    arch = max((arch for arch in known if arch <= capability), default=None)
    if arch is None:
        raise DeviceError(
            f"this NVRTC compiles for sm_{min(known)} and later, not sm_{capability}; pip install 'devaddr[cuda12]'"
        )
    if arch // 10 == capability // 10:
        target, get_size, get = f"sm_{arch}", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    else:
        target, get_size, get = f"compute_{arch}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    # Contracting a multiply and an add would round differently from the host.
    options = [f"-arch={target}", "-std=c++17", "-fmad=false", *(f"-D{k}={v}" for k, v in macros.items())]
    if _call(nvrtc.nvrtcVersion) >= [12, 4]:
        options.append("-minimal")  # skips declarations that the kernels do not use
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"devaddr.cu", len(headers), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise DeviceError(f"NVRTC failed for {target}: {log[:-1].decode(errors='replace') or status.name}")
        return _fetch(get_size, get, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _call(function: Callable[..., Any], *args: object) -> Any:
    status, *results = function(*args)
    if status:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(get_size: Callable[..., Any], get: Callable[..., Any], program: object) -> bytes:
    result = bytes(_call(get_size, program))
    _call(get, program, result)
    return result
