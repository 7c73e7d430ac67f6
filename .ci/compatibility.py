"""Check an earlier release against the installed devaddr: its public names, its manual's code and its examples.

Usage: compatibility.py DIRECTORY, which holds that release's README.md, docs and tests/public.txt.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PUBLIC = Path(__file__).resolve().parents[1] / "tests/public.txt"
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SIGNATURE = re.compile(r"([\w.]+)\((.*)\)")
# Text that an example must print. The others assert their own results.
OUTPUT = {
    "pipeline.py": "".join(f"step {step}: mean {step}.0\n" for step in range(6)),
    "tensor.py": "[[2.5, 4.5], [6.5, 8.5]]\n",
    "data_parallel.py": "step 39: loss 0.0",
}


def only_gained_options(old, new):
    """Whether the line `new` is the signature `old` with more optional arguments, and none of its own moved."""
    before, after = SIGNATURE.fullmatch(old), SIGNATURE.fullmatch(new)
    if not (before and after and before[1] == after[1]):
        return False
    (old_positional, old_named), (new_positional, new_named) = parameters(before[2]), parameters(after[2])
    added = [*new_positional[len(old_positional) :], *(new_named - old_named)]
    kept = new_positional[: len(old_positional)] == old_positional and old_named <= new_named
    return kept and all(default is not None for _, default in added)


def parameters(text):
    """The positional parameters in order, and the set of the others. Each is a name and its default, or None."""
    args = ast.parse(f"def f({text}): pass").body[0].args
    names = [f"{arg.arg}/" for arg in args.posonlyargs] + [arg.arg for arg in args.args]
    defaults = [None] * (len(names) - len(args.defaults)) + [ast.unparse(value) for value in args.defaults]
    named = {(arg.arg, value and ast.unparse(value)) for arg, value in zip(args.kwonlyargs, args.kw_defaults)}
    named |= {(stars, "()") for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}
    return list(zip(names, defaults)), named


def names_are_kept(release):
    current = PUBLIC.read_text().splitlines()
    lines = (release / "tests/public.txt").read_text().splitlines()
    lost = [old for old in lines if old not in current and not any(only_gained_options(old, new) for new in current)]
    return report(f"{len(lines)} public names", not lost, "".join(f"no counterpart: {line}\n" for line in lost))


def page_runs(page):
    """Its blocks run as one program, in which each line keeps its number. A warning is an error."""
    text, program = page.read_text(), ""
    for block in PYTHON.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return runs(page.name, "-W", "error", "-c", program)


def runs(name, *arguments):
    start, environment = time.monotonic(), os.environ | {"DEVADDR_DEVICE": "cpu"}
    with tempfile.TemporaryDirectory() as directory:
        result = subprocess.run(
            [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True, timeout=600
        )
    passed = result.returncode == 0 and OUTPUT.get(name, "") in result.stdout
    return report(f"{name}, {time.monotonic() - start:.0f} s", passed, result.stdout + result.stderr)


def report(name, passed, detail):
    print(f"ok     {name}" if passed else f"FAILED {name}\n{detail}", flush=True)
    return passed


def main(release):
    pages = [page for page in (release / "README.md", *release.glob("docs/*.md")) if PYTHON.search(page.read_text())]
    examples = sorted(release.glob("docs/examples/*.py"))
    if not (pages and examples):
        sys.exit(f"{release} has no manual or no examples")
    results = [names_are_kept(release), *map(page_runs, sorted(pages)), *(runs(path.name, path) for path in examples)]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
