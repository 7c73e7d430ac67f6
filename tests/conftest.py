import functools
import os
import signal

import plugins
import pytest
from hypothesis import HealthCheck, settings

import devaddr
from devaddr.backends import discovery
from devaddr.layout import catalogue
from devaddr.runtime import registry

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--device", action="append", help="test this device; by default, the first of each kind")
    parser.addoption("--large", action="store_true", help="also run the tests that need several GiB")
    parser.addoption("--ranks", action="store_true", help="also launch jobs of several ranks, which need MPI")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", metafunc.config.getoption("device") or first_of_each_kind(), indirect=True)


@functools.cache
def first_of_each_kind():
    return [str(device) for device in devaddr.devices() if str(device).partition(":")[2] in ("", "0")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("needs --large")


@pytest.fixture
def device(request):
    return devaddr.device(request.param)


@pytest.fixture
def simulated():
    """Whether CUDA is a simulator, whose kernels are slow and which counts and fails calls on request."""
    return os.environ.get("CUDASIM") == "1"  # which the simulator sets; outside it, this may be its path


@pytest.fixture
def own_backends(monkeypatch):
    """The backends and formats that the test registers are forgotten after it."""
    for module, name in ((discovery, "_registered"), (catalogue, "_registered"), (registry, "_devices")):
        monkeypatch.setattr(module, name, dict(getattr(module, name)))


@pytest.fixture(params=["itself", "plug-in", "plug-in with a kernel"])
def any_device(request, device, own_backends):
    """The device; and with `cpu`, also plug-ins of protocol 1."""
    if request.param == "itself":
        return device
    if device != "cpu":
        pytest.skip("plug-ins run once")
    devaddr.backends.register("plugin", plugins.Toy if request.param == "plug-in" else plugins.ByBoxes)
    return devaddr.device("plugin:0")


@pytest.fixture
def written(monkeypatch):
    """The size of each write to a file."""
    sizes, pwrite = [], os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: sizes.append(len(data)) or pwrite(fd, data, at))
    return sizes
