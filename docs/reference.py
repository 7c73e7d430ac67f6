"""Write docs/api.md from the docstrings, and tests/public.txt, which pins the public surface.

Run it after a change to either: `python docs/reference.py`. A line that leaves public.txt breaks a promise.
"""

import argparse
import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import json
import re
import sys
import tempfile
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import devaddr
from devaddr import cli
from devaddr.layout.layout import byte_layout
from devaddr.layout.plan import plan
from devaddr.testing import suite

ROOT = Path(__file__).resolve().parents[1]
PAGE, PIN = ROOT / "docs/api.md", ROOT / "tests/public.txt"
MODULES = ("devaddr", "devaddr.debug", "devaddr.distributed", "devaddr.backends", "devaddr.testing", "devaddr.torch")
# The other classes are only handed out.
CONSTRUCTED = ("DeviceAddress", "Format", "Scaling", "Recorder", "Backend", "Position")
PROTOCOLS = re.compile(r"__(array|await|bool|cuda_array_interface|dlpack|dlpack_device|enter|exit)__")

INTRODUCTION = """# API reference

<!-- Written by docs/reference.py from the docstrings. -->

**What this page names is public, and later releases keep it working.** So are the [commands](cli.md), the \
[environment variables](guide.md#environment-variables), the [stored formats](files.md#stored-formats), the names of \
formats and dtypes, and the [parts of a plan](backends.md#converting-on-the-device) that a backend is given.

Every other module is private, with or without an underscore: import nothing from `devaddr.runtime` or \
`devaddr.debug.recorder`, say. So are the wording of messages and `repr`, and the constructor of a class that is \
shown without one. Only `backends.Backend` is meant to be subclassed. Records may gain fields, so read them by name.

| Argument | Takes |
|---|---|
| `shape` | a sequence of integers, or one integer |
| `dtype` | a [name](dtypes.md), or a dtype of NumPy, ml_dtypes or PyTorch |
| `format`, `host_format` | a [name](formats.md) or a `Format` |
| `device` | a name such as `"cuda:1"`, a `Device`, or None for the default |
| `stream` | a `Stream`, [another library's stream](memory.md#foreign-streams), or None for the default |
| `overflow` | a [policy](dtypes.md#overflow) |
| `timeout` | seconds |
"""


@functools.cache
def load(module):
    """`devaddr.torch` is read with a stand-in for PyTorch, which may not be installed."""
    if module != "devaddr.torch":
        return importlib.import_module(module)
    importlib.import_module("devaddr.weights")
    spec = importlib.util.find_spec(module)
    with mock.patch.dict(sys.modules, torch=mock.Mock(Tensor=object)):
        spec.loader.exec_module(package := importlib.util.module_from_spec(spec))
    return package


def exports(module):
    """Its public names and their values: the classes, the functions, and the errors last."""
    package = load(module)
    found = [(name, getattr(package, name)) for name in package.__all__ if f"{module}.{name}" not in MODULES]
    return sorted(found, key=lambda item: (is_error(item[1]), not inspect.isclass(item[1]), item[0] != "DeviceAddress"))


def is_error(value):
    return inspect.isclass(value) and issubclass(value, BaseException)


def members(cls):
    fields = [*getattr(cls, "__annotations__", ()), *vars(cls)]
    return [name for name in dict.fromkeys(fields) if not name.startswith("_") or PROTOCOLS.fullmatch(name)]


def signature(value):
    """Without the annotations, whose aliases are private; empty for what users do not call."""
    if not callable(value) or (inspect.isclass(value) and value.__name__ not in CONSTRUCTED):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def definition(module, name):
    """The statement that defines a name, behind any imports, and the lines of its file."""
    source = inspect.getsource(load(module))
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return definition(node.module, name)
    return next(node for node in tree.body if defined_by(node) == name), source.splitlines()


def defined_by(node):
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name


def words(node, lines):
    """The docstring; or for a variable, the `#:` comment beside or above it."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return re.sub(r"(?<=\S)\n(?=\S)", " ", ast.get_docstring(node) or "")
    above = lines[node.lineno - 2].strip()
    return lines[node.lineno - 1].partition("#: ")[2] or (above[3:] if above.startswith("#: ") else "")


def heading(name, value, node):
    returns = ast.unparse(node.returns) if getattr(node, "returns", None) else "None"
    returns = re.sub(r"\bArray\b", "ndarray", returns.replace("[Any]", ""))
    shown = signature(value) and not re.search(r"^(None|Any|Self|T|object)$|Iterator|Generator|Context", returns)
    return f"`{name}{signature(value)}{f' -> {returns}' if shown else ''}`"


def title(name, value):
    return f"class {name}" if inspect.isclass(value) else name


def section(module, name, value):
    node, lines = definition(module, name)
    yield f"\n### {title(name, value)}\n"
    if signature(value):
        yield heading(name, value, node) + "\n"
    yield words(node, lines)
    if not inspect.isclass(value):
        return
    inner = {}
    for each in node.body:  # a property's getter comes before its setter
        if defined_by(each) in members(value):
            inner.setdefault(defined_by(each), each)
    described = {member: words(each, lines) for member, each in inner.items()}
    fields = [member for member in inner if not callable(getattr(value, member, None))]
    if fields:
        yield "\n| Attribute | Meaning |\n|---|---|"
        yield from (f"| `{field}` | {' '.join(described[field].split())} |" for field in fields)
    for method in inner:
        if method not in fields and (described[method] or not method.startswith("_")):
            yield f"\n**{heading(f'{name}.{method}', getattr(value, method), inner[method])}**\n\n{described[method]}"


def page():
    parts = [INTRODUCTION.rstrip()]
    for module in MODULES:
        titles = {name: title(name, value) for name, value in exports(module) if not is_error(value)}
        links = (f"[`{name}`](#{text.lower().replace(' ', '-')})" for name, text in titles.items())
        parts += [f"\n## {module}\n", ", ".join(links)]
        errors = []
        for name, value in exports(module):
            if is_error(value):
                errors.append(f"| `{name}` | {', '.join(f'`{base}`' for base in bases(value))} | {value.__doc__} |")
            else:
                parts += section(module, name, value)
        if errors:
            parts += [f"\n### Errors of {module}\n", "| Name | Derives from | Meaning |\n|---|---|---|", *errors]
    return "\n".join(parts) + "\n"


def bases(error):
    return [base.__name__ for base in error.__bases__]


def python_surface():
    for module in MODULES:
        for name, value in exports(module):
            yield f"{module}.{name}" + (f"({', '.join(bases(value))})" if is_error(value) else signature(value))
            for member in sorted(members(value)) if inspect.isclass(value) else ():
                required = " required" * (member in getattr(value, "__abstractmethods__", ()))
                yield f"{module}.{name}.{member}{signature(getattr(value, member, None))}{required}"


def command_surface():
    for name, command in cli.COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        cli.configure(parser, command)
        for action in parser._actions:
            values = f" {'|'.join(action.choices)}" if action.choices else "" if action.nargs == 0 else " VALUE"
            yield f"devaddr {name} " + (
                "/".join(action.option_strings) + values if action.option_strings else action.dest
            )


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(list(arguments))
    return output.getvalue()


def output_surface():
    """The keys that each command prints as JSON, with those of a row of its tables, and its columns in CSV."""
    # One promise of the conformance suite shows the keys as well as all do.
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(suite, "_STAGES", suite._STAGES[:1]):
        path = str(devaddr.DeviceAddress((1,), "int8", device="cpu").dump(f"{folder}/x"))
        tables = {"formats": ["ND", "--shape=1"], "convert": [path, path], "inspect": [path], "diff": [path, path]}
        for name, arguments in {"info": [], "demo": ["--device=cpu"], **tables, "conformance": ["cpu"]}.items():
            for key, value in json.loads(printed(name, *arguments, "--json")).items():
                is_table = isinstance(value, list) and value and isinstance(value[0], dict)
                keys = [f"{key}[].{column}" for column in value[0]] if is_table else [key]
                yield from (f"devaddr {name} --json: {each}" for each in keys)
        for name, arguments in tables.items():
            columns = printed(name, *arguments, "--csv").splitlines()[0].split(",")
            yield from (f"devaddr {name} --csv: {column}" for column in columns)


def plan_surface():
    """What backends.md lists as the public parts of a plan, each looked up in a real one."""
    table = (ROOT / "docs/backends.md").read_text().partition("These parts of a plan are public:")[2].split("\n\n")[1]
    layout = byte_layout(2)
    given = SimpleNamespace(plan=(made := plan(layout, layout)), box=made.copies[0])
    for name in re.findall(r"`((?:plan|box)\.[\w.]+)", table):
        yield f"Backend.convert: {name}{signature(attrgetter(name)(given))}"


def variables():
    sources = (path.read_text() for path in Path(devaddr.__file__).parent.rglob("*.py"))
    return sorted({name for text in sources for name in re.findall(r"environ\W+(?:get\W+)?(DEVADDR_\w+)", text)})


def pin():
    surfaces = python_surface, plan_surface, command_surface, output_surface, variables
    return "".join(f"{line}\n" for surface in surfaces for line in surface())


if __name__ == "__main__":
    PAGE.write_text(page())
    PIN.write_text(pin())
