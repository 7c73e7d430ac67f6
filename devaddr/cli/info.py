"""Show the devices, the SIMD level and the threads, and why a backend is unusable if it is."""

from __future__ import annotations

import argparse
import contextlib
import platform
from pathlib import Path
from typing import Any

import numpy as np

import devaddr
from devaddr import engine
from devaddr.cli.output import print_json, print_table
from devaddr.runtime.device import state_of
from devaddr.runtime.registry import survey


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def run(args: argparse.Namespace) -> None:
    facts = host() | _devices()
    if args.json:
        print_json(facts)
        return
    versions = "{devaddr} (Python {python}, NumPy {numpy})".format(**facts)
    simd = f"{facts['simd']} (this processor has {', '.join(facts['simd_levels'])})"
    print_table(
        [
            ("devaddr", versions),
            ("processor", facts["processor"]),
            ("simd", simd),
            ("threads", facts["threads"]),
            ("default", facts["default"] or "none"),
            *facts["devices"].items(),
            *([("nvrtc", facts["nvrtc"])] if "nvrtc" not in facts["unusable"] else []),
            *((part, f"unusable: {reason}") for part, reason in facts["unusable"].items()),
        ]
    )


def host() -> dict[str, Any]:
    """What a timing on this machine depends on."""
    return {
        "devaddr": devaddr.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "processor": _processor(),
        "simd": engine.simd_level(),
        "simd_levels": list(engine.simd_levels()),
        "threads": engine.num_threads(),
    }


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _devices() -> dict[str, Any]:
    devices, unusable = survey()
    nvrtc, problem = _nvrtc(has_driver="cuda" not in unusable)
    if problem:
        unusable["nvrtc"] = problem
    try:
        default = str(devaddr.device())
    except devaddr.DeviceError as error:
        default, unusable["DEVADDR_DEVICE"] = None, str(error)
    described = {str(device): str(state_of(device).backend.description) for device in devices}
    return {"default": default, "devices": described, "nvrtc": nvrtc, "unusable": unusable}


def _nvrtc(has_driver: bool) -> tuple[str | None, str | None]:
    """NVRTC's version, and the reason if it cannot compile our kernels."""
    try:
        from devaddr.backends.cuda import nvrtc
    except ImportError as error:
        return None, f"cuda-python cannot be imported ({error})"
    version = nvrtc.version()
    missing = None if version else "it is not installed; the extras cuda12 and cuda13 bring it"
    return ".".join(map(str, version)) if version else None, nvrtc.unusable() if has_driver else missing
