"""Discovery: backends that are registered, installed, broken or too new."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import run_python, run_script

import devaddr
from devaddr import backends

TOY = Path(__file__).resolve().parents[1] / "docs/examples/toy-backend"
SUBCLASS = "from devaddr_toy import ToyBackend\nclass Plugin(ToyBackend):\n    formats = {}\n"
BROKEN = {
    "syntax": ("def (", "SyntaxError"),
    "missing": ("import no_such_driver", "No module named 'no_such_driver'"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "function": ("def Plugin(): pass", "not a subclass"),
    "future": (SUBCLASS + "    protocol = 2", "needs protocol 2, but this devaddr has 1; upgrade"),
    "counting": (SUBCLASS + "    count = classmethod(lambda cls: 1 / 0)", "ZeroDivisionError"),
    "uncounted": (SUBCLASS + "    count = classmethod(lambda cls: None)", "TypeError"),
    "clash": (SUBCLASS + "    formats = {'FINE': 'a b -> b a', 'NHWC': 'a b -> b a'}", "NHWC already means"),
}


def install(folder, name, entry, source=""):
    """What pip would leave of a package with one module and one entry point."""
    (folder / f"{name}.py").write_text(source)
    (metadata := folder / f"{name}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[devaddr.backends]\n{entry}\n")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install(folder, "devaddr_toy", "toy = devaddr_toy:ToyBackend", (TOY / "devaddr_toy.py").read_text())
    for kind, (source, _) in BROKEN.items():
        install(folder, f"plugin_{kind}", f"{kind} = plugin_{kind}:Plugin", source)
    opening = "    def __init__(self, index):\n        super().__init__(1 // index)"
    install(folder, "plugin_half", "half = plugin_half:Plugin", SUBCLASS + opening)
    install(folder, "usurper", "cpu = usurper:Plugin", "raise SystemExit('never imported')")
    (folder / "pyopencl.py").write_text("raise AttributeError('built for another NumPy')")
    install(folder, "garbled", "a line with no equals sign")
    for name in ("rival_a", "rival_b"):
        install(folder, name, f"twice = {name}:Plugin", SUBCLASS)
    return str(folder)


def output(script, site, device="cpu"):
    done = run_script(script, device, PYTHONPATH=site)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_info_reports_each_broken_plugin_and_lists_the_rest(site):
    done = run_python("-m", "devaddr", "info", "--json", device="toy:1", PYTHONPATH=site)
    facts = json.loads(done.stdout)
    assert (done.returncode, done.stderr, facts["default"]) == (0, "", "toy:1")
    assert {"cpu", "toy:0", "toy:1", "half:1"} <= facts["devices"].keys()
    reasons = {kind: reason for kind, (_, reason) in BROKEN.items()}
    reasons |= {"half:0": "ZeroDivisionError", "twice": "several plug-ins", "usurper:Plugin of usurper": "built in"}
    reasons |= {"garbled": "malformed", "opencl": "another NumPy"}
    for kind, reason in reasons.items():
        assert reason in facts["unusable"][kind] and kind not in facts["devices"]
    assert "plugin_future" in facts["unusable"]["future"]


def test_plugins_are_looked_for_and_imported_only_when_needed(site):
    script = """
        import sys
        def loaded():
            prefixes = ("plugin_", "devaddr_toy", "pyopencl", "importlib.metadata")
            return sorted({name[:7] for name in sys.modules if name.startswith(prefixes)})
        np.asarray(DeviceAddress.from_host(np.ones((1, 2, 3, 4)), "float16", "NC1HWC0"))
        print(loaded())
        DeviceAddress.from_host([1], device="toy")
        print(loaded())
    """
    assert output(script, site) == ["[]", "['devaddr', 'importl']"]


def test_a_plugins_format_is_known_before_its_device_and_a_refused_one_adds_none(site):
    script = """
        values = np.arange(45, dtype="int8").reshape(5, 9)
        address = DeviceAddress.from_host(values, format="TOY_TILES", device="toy:1").to("toy:0")
        tiles = np.pad(values, [(0, 3), (0, 7)]).reshape(2, 4, 2, 8).transpose(0, 2, 1, 3)
        print(address.read_bytes() == tiles.tobytes(), "FINE" in devaddr.formats())
        for name in ("future", "nonesuch", "toy:2"):
            try:
                devaddr.device(name)
            except devaddr.DeviceError as error:
                print(error)
    """
    formats, too_new, unknown, beyond = output(script, site)
    assert formats == "True False"
    assert "needs protocol 2" in too_new and ", toy" in unknown and "the last one is toy:1" in beyond


def test_dlpack_finds_a_plugins_device_by_its_type(site):
    script = """
        from devaddr.backends import register
        from devaddr.backends.cpu import CpuBackend
        register("extension", type("Extension", (CpuBackend,), {"dlpack_type": 12}))
        source = DeviceAddress.from_host([1, 2], device="extension")
        class Tensor:
            __dlpack__, __dlpack_device__ = source.__dlpack__, source.__dlpack_device__
        shared = DeviceAddress.from_dlpack(Tensor())
        print(shared.device, shared.ptr == source.ptr)
        Tensor.__dlpack_device__ = lambda self: (7, 0)
        try:
            DeviceAddress.from_dlpack(Tensor())
        except devaddr.DeviceError as error:
            print("type 7 is not supported" in str(error))
    """
    assert output(script, site) == ["extension:0 True", "True"]


class Blocking(backends.Backend):
    """The least that a backend can be."""

    protocol = 1
    count = classmethod(lambda cls: 1)

    def allocate(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def free(self, buffer):
        pass

    def upload(self, queue, dst, src):
        dst.buffer[dst.offset :][: src.size] = src

    def download(self, queue, dst, src):
        dst[:] = src.buffer[src.offset :][: dst.size]

    def copy(self, queue, dst, src, nbytes):
        self.upload(queue, dst, src.buffer[src.offset :][:nbytes])


@pytest.mark.usefixtures("own_backends")
def test_a_registered_backend_without_pointers_works_and_says_what_it_lacks():
    for _ in range(2):
        backends.register("least", Blocking)
    address = devaddr.DeviceAddress.from_host([[1.5, 2]], "float16", "FRACTAL_NZ", device="least")
    assert address.device in devaddr.devices() and address.to(dtype="int8").sync_device_to_host().tolist() == [[1, 2]]
    with address.use() as (buffer, offset):
        assert buffer[offset : offset + 4].view("float16").tolist() == [1.5, 2]
    address.offload().wait()
    with pytest.raises(devaddr.DeviceError, match="no pointers"):
        _ = address.ptr
    with pytest.raises(BufferError, match="DLPack"):
        address.__dlpack__()
    with pytest.raises(devaddr.DeviceError, match="cannot wrap pointers"):
        devaddr.DeviceAddress.from_pointer(64, (1,), "int8", device="least")
    assert address.location == "host"


@pytest.mark.usefixtures("own_backends")
@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("cuda", {}, "is taken"),
        ("least", {}, "is taken"),
        ("NPU:0", {}, "bad kind"),
        ("npu", {"protocol": None}, "protocol = 1"),
        ("npu", {"protocol": 2}, "upgrade devaddr"),
        ("npu", {"copy": backends.Backend.copy}, "does not define copy"),
        ("npu", {"create_queue": lambda self: 1}, "does not define record, synchronize"),
        ("npu", {"formats": ["TILES"]}, "must be a dict"),
        ("npu", {"formats": {"BAD": "a -> b"}}, "pattern"),
    ],
)
def test_register_refuses_with_the_reason(kind, changes, message):
    backends.register("least", Blocking)
    with pytest.raises(devaddr.Error, match=message):
        backends.register(kind, type("Changed", (Blocking,), changes))
    with pytest.raises(devaddr.DeviceError, match="unknown device"):
        devaddr.device("npu")


def test_the_example_is_short_and_the_guide_names_the_whole_protocol():
    assert len((TOY / "devaddr_toy.py").read_text().splitlines()) < 150
    guide = (TOY.parents[1] / "backends.md").read_text()
    assert [name for name in vars(backends.Backend) if not name.startswith("_") and f"`{name}" not in guide] == []
