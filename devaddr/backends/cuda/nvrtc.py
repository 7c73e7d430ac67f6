"""NVRTC, the optional run-time compiler: whether it can serve this driver, and compiling with it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from cuda.bindings import nvrtc

from devaddr.backends.cuda.cache import cached
from devaddr.backends.cuda.driver import call, cu
from devaddr.errors import DeviceError

_uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))


def version() -> tuple[int, int] | None:
    """NVRTC's version, or None if it is not installed."""
    try:
        major, minor = _call(nvrtc.nvrtcVersion)
    except (RuntimeError, OSError):
        return None
    return major, minor


def unusable(capability: int | None = None) -> str | None:
    """Why kernels cannot be compiled for this driver, or for a GPU of this capability; None if they can."""
    driver, found = call(cu.cuDriverGetVersion) // 1000, version()
    remedy = "pip uninstall nvidia-cuda-nvrtc, and install 'devaddr[cuda12]'"  # of two, the bindings load the newer
    if found is None:
        return f"NVRTC is not installed; pip install 'devaddr[cuda{min(driver, 13)}]'"
    if found[0] > driver:
        return f"NVRTC {found[0]}.{found[1]} is newer than the driver, which supports CUDA {driver}; {remedy}"
    if capability is not None and capability < (oldest := min(_call(nvrtc.nvrtcGetSupportedArchs))):
        return f"NVRTC {found[0]} compiles for sm_{oldest} and later, not sm_{capability}; {remedy}"
    return None


def compile(source: str, headers: Mapping[str, str], macros: Mapping[str, object], capability: int) -> bytes:
    """An image that a GPU of this compute capability (90 for 9.0) can load. Needs no driver.

    A cubin for a GPU that NVRTC knows, because a driver refuses PTX from a later version than its own.
    The driver of any other GPU is newer than NVRTC, and a neighbour's cubin may not run there.
    """
    arch = max((arch for arch in _call(nvrtc.nvrtcGetSupportedArchs) if arch <= capability), default=capability)
    if arch == capability:
        target, get_size, get = f"sm_{arch}", nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
    else:
        target, get_size, get = f"compute_{arch}", nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
    # Contracting a multiply and an add would round differently from the host.
    options = [f"-arch={target}", "-std=c++17", "-fmad=false", *(f"-D{k}={v}" for k, v in macros.items())]
    if _call(nvrtc.nvrtcVersion) >= [12, 4]:
        options.append("-minimal")  # skips declarations that the kernels do not use
    key = source, dict(headers), options, version()
    return cached(key, lambda: _compile(source, headers, options, get_size, get))


def _compile(
    source: str, headers: Mapping[str, str], options: list[str], get_size: Callable[..., Any], get: Callable[..., Any]
) -> bytes:
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"devaddr.cu", len(headers), texts, names)
    locale = _uselocale(None)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            raise DeviceError(f"NVRTC failed with {options[0]}: {log[:-1].decode(errors='replace') or status.name}")
        return _fetch(get_size, get, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
        _uselocale(locale)  # NVRTC 12 leaves the thread in the C locale, where Python opens text files as ASCII


def _call(function: Callable[..., Any], *args: object) -> Any:
    status, *results = function(*args)
    if status:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(get_size: Callable[..., Any], get: Callable[..., Any], program: object) -> bytes:
    result = bytes(_call(get_size, program))
    _call(get, program, result)
    return result
