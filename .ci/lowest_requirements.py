"""Prints each runtime dependency of pyproject.toml, pinned to its lowest declared version."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [project["optional-dependencies"][extra] for extra in sys.argv[1:]]
for requirements in (project["dependencies"], *extras):
    for requirement in requirements:
        if not (match := re.fullmatch(r"([\w.-]+)>=([\d.]+)(,!=[\d.]+)*", requirement)):
            sys.exit(f"expected NAME>=VERSION in pyproject.toml, got {requirement!r}")
        print(f"{match[1]}=={match[2]}")
