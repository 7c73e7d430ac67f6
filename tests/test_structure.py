"""The rules of docs/architecture.md that `lint-imports` cannot check, since it does not see the compiled module."""

import ast
import graphlib
from pathlib import Path

import pytest

import devaddr

ROOT = Path(devaddr.__file__).parent
TREES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
}
OF_OTHER_LIBRARIES = {"_version", "_asdict", "_exit", "_fields", "_getframe", "_replace"}
OF_OTHER_LIBRARIES |= {"_C", "_buffers", "_disabled_torch_function_impl", "_init_weights", "_make_wrapper_subclass"}
OF_OTHER_LIBRARIES |= {"_parameters", "_pytree"}


def imports(tree, modules):
    """All of them: those in functions and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in {*modules, "devaddr._core"} else node.module for name in names)


def check_acyclic(trees):
    graphlib.TopologicalSorter({name: set(imports(tree, trees)) for name, tree in trees.items()}).prepare()


def foreign_private_names(tree):
    used, defined, imported = set(), {"_core", *OF_OTHER_LIBRARIES}, set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super")), name) | ast.FunctionDef(name):
                defined.add(name)
            case ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(_, name):
                used.add(name)
            case ast.ImportFrom(_, aliases):
                imported |= {alias.name for alias in aliases} - {"_core"}
    return {name for name in used - defined | imported if name.startswith("_") and not name.startswith("__")}


def test_imports_form_no_cycle():
    check_acyclic(TREES)
    with pytest.raises(graphlib.CycleError):
        check_acyclic({"p.a": ast.parse("from p import b"), "p.b": ast.parse("if TYPE_CHECKING:\n from p.a import A")})


def test_no_module_uses_the_underscore_names_of_another():
    assert {name: found for name, tree in TREES.items() if (found := foreign_private_names(tree))} == {}
    assert foreign_private_names(ast.parse("from a import _b\nself._own = other._own + other._c")) == {"_b", "_c"}
