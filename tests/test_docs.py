import re
from pathlib import Path

import pytest

import devaddr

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


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_formats_page_names_the_whole_catalogue(monkeypatch):
    monkeypatch.setattr("devaddr.layout.catalogue._registered", {})
    assert set(devaddr.formats()) <= set(re.findall(r"\w+", (ROOT / "docs/formats.md").read_text()))
