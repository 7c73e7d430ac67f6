"""The promises: names, signatures, flags, and what a pickle refers to."""

import inspect
import pickle
import pickletools
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import devaddr
from devaddr import DeviceAddress, Format, debug, distributed

ROOT = Path(__file__).resolve().parents[1]
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/reference.py")))
REFRESH = "if the change is meant, run `python docs/reference.py`"


def test_the_public_surface_is_the_pinned_one():
    assert reference.pin().splitlines() == reference.PIN.read_text().splitlines(), REFRESH


def test_the_reference_page_is_current():
    assert reference.page().splitlines() == reference.PAGE.read_text().splitlines(), REFRESH


def test_the_manual_names_every_flag_and_variable():
    flags = {line.split()[2] for line in reference.command_surface() if " --" in line}
    assert len(flags) > 20 and {flag for flag in flags if flag not in (ROOT / "docs/cli.md").read_text()} == set()
    assert [name for name in reference.variables() if name not in (ROOT / "docs/guide.md").read_text()] == []


def test_objects_show_nothing_that_is_not_pinned(device):
    address, pinned = DeviceAddress.from_host([1.0], device=device), reference.PIN.read_text()
    with distributed.init(device=device) as group, debug.Recorder() as recorder:
        with group.grouped() as block:
            pass
        results = debug.stats(address), debug.diff(address, address), debug.diff({"x": 1}, {"x": 1})
        for thing in (
            address,
            address.format,
            device,
            device.stream(),
            address.prefetch(),
            block,
            group,
            recorder,
            *results,
        ):
            cls = next(cls for cls in type(thing).__mro__ if cls.__module__ in reference.MODULES)
            names = [f"{cls.__module__}.{cls.__name__}.{name}" for name in dir(thing) if not name.startswith("_")]
            assert [name for name in names if f"{name}(" not in pinned and f"{name}\n" not in pinned] == []


def test_pickles_name_only_public_paths():
    modules = set(reference.MODULES) - {"devaddr.torch"}
    exported = [value for module in modules for _, value in reference.exports(module)]
    errors = [cls("message") for cls in exported if reference.is_error(cls)]
    cpu, x = devaddr.device("cpu"), np.ones(2)
    things = [DeviceAddress.from_host(x, device=cpu), Format("NC1HWC0", c0=8), cpu, cpu.memory_stats()]
    things += [debug.stats(x), debug.diff({"x": x}, {"x": x}), *errors, *filter(inspect.isfunction, exported)]
    paths = {text for _, text, _ in pickletools.genops(pickle.dumps(things)) if str(text).startswith("devaddr")}
    assert "devaddr" in paths and paths <= set(reference.MODULES)
    assert list(map(type, pickle.loads(pickle.dumps(things)))) == list(map(type, things))


def test_a_pickled_format_and_device_of_version_1_still_load_and_a_later_one_is_refused():
    stored = (ROOT / "tests/fixtures/pickle-format-v1.pkl").read_bytes()
    format, device = pickle.loads(stored)
    assert format == Format("FRACTAL_Z", groups=2, c0=8) and device is devaddr.device("cpu")
    with pytest.raises(devaddr.FileFormatError, match=r"version 2.*upgrade"):
        pickle.loads(stored.replace(b"version\x94K\x01", b"version\x94K\x02"))
