import functools
import gc
import os
import signal
import sys

import plugins
import pytest
import support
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
    parser.addoption("--fake-cuda", action="store_true", help="run the tests of a device on a fake CUDA driver")


@pytest.fixture(autouse=True, scope="session")
def own_kernel_cache(tmp_path_factory):
    os.environ.setdefault("DEVADDR_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


def pytest_configure(config):
    if not config.getoption("fake_cuda"):
        return
    sys.path.insert(0, support.FAKE_CUDA)
    import fake_driver

    fake_driver.install()
    os.environ["PYTHONPATH"] = support.python_path(os.environ.get("PYTHONPATH"))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    config.addinivalue_line("filterwarnings", f"ignore:{fake_driver.HOST_CONVERTS}:RuntimeWarning")
    config.option.device = config.option.device or ["cuda:0"]


def pytest_collection_modifyitems(config, items):
    if config.getoption("fake_cuda"):
        config.hook.pytest_deselected(items=[item for item in items if "device" not in item.fixturenames])
        items[:] = [item for item in items if "device" in item.fixturenames]


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # hundreds of tests collect garbage, and would each walk all that was imported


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
    yield devaddr.device(request.param)
    if fake := support.fake_driver():
        faults, fake.faults[:] = fake.faults[:], []
        assert not faults


@pytest.fixture
def simulated():
    """Whether CUDA is the simulator, whose kernels are slow, or the fake. Both count and fail calls on request."""
    return support.is_simulated()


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
