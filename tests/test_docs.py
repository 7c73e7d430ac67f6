import re
import shlex
from pathlib import Path

import pytest

import devaddr
from devaddr import cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTHON = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if PYTHON.search(page.read_text())], ids=lambda p: p.name)
def test_the_code_of_a_page_runs(page, own_backends, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("devaddr.layout.catalogue._registered", {})
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in PYTHON.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback points into the page
        exec(compile(lines_above + block[1], str(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_pictures_of_formats_are_what_the_command_draws(capsys):
    pictures = re.findall(r"^\$ devaddr (.*)\n([^$`]+)", (ROOT / "docs/formats.md").read_text(), re.MULTILINE)
    assert pictures
    for line, picture in pictures:
        cli.main(shlex.split(line))
        assert capsys.readouterr().out.strip() == picture.strip()


def test_the_formats_page_names_the_whole_catalogue(monkeypatch):
    monkeypatch.setattr("devaddr.layout.catalogue._registered", {})
    assert set(devaddr.formats()) <= set(re.findall(r"\w+", (ROOT / "docs/formats.md").read_text()))
