"""Jobs that stay on this machine. Launchers listen on every interface, so they get a network of their own."""

from __future__ import annotations

import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache

_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""
_SETTINGS = (
    "HYDRA_LAUNCHER=fork",
    "HYDRA_IFACE=lo",
    "UCX_TLS=self,sm",
    "GLOO_SOCKET_IFNAME=lo",
    "NCCL_SOCKET_IFNAME=lo",
)


def mpiexec() -> str | None:
    """The launcher beside this Python, else the one on the path; None if it or mpi4py is missing."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return shutil.which("mpiexec", path=path) if importlib.util.find_spec("mpi4py") else None


@cache
def isolated() -> tuple[str, ...] | None:
    """What runs a command with no interface but `lo`; None where the system does not allow that."""
    for flags in ("-n", "-rn") if shutil.which("unshare") else ():
        prefix = ("unshare", flags, sys.executable, "-S", "-c", _LOOPBACK_UP, "env", *_SETTINGS)
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None
