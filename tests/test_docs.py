"""Every example in the README and the docs runs, and the reference is complete."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import decisionjax as dj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page == PAGES[0] else pytest.mark.slow)
        for page in PAGES
        if examples(page)
    ],
)
def test_examples_run(page, tmp_path):
    script = examples(page)
    if "genjax" in script and importlib.util.find_spec("genjax") is None:
        pytest.skip("needs GenJAX")
    (tmp_path / "page.py").write_text(script)
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_reference_covers_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    groups = ["experiments", "losses", "priors", "solvers", "mc", "plot"]
    names = [name for name in dj.__all__ if name not in groups]
    names += [f"{group}.{name}" for group in groups for name in getattr(dj, group).__all__]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
