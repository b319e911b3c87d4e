"""`make test-oldest` runs on the lower bounds that the package declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    return {
        requirement.name: Version(bound.version)
        for requirement in map(Requirement, lines)
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_every_lower_bound_is_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    pins = (ROOT / "requirements" / "oldest.txt").read_text().splitlines()
    pinned = versions([line for line in pins if not line.startswith("#")], "==")
    assert pinned == versions(project["dependencies"] + extras, ">=")
    assert {Requirement(line).name for line in project["dependencies"]} <= set(pinned)
