"""Creates the virtual environments in which the libraries are installed."""

import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[2]


def create_environment(name, environment):
    """Create `environment` under .venv/ unless it is up to date, and return its interpreter."""
    directory = PROJECT_DIRECTORY / ".venv" / f"ecosystem-{name}"
    interpreter, stamp = directory / "bin" / "python", directory / "packages.stamp"
    project = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text())["project"]
    # opconform itself is imported from the checkout.
    packages = [*project["dependencies"], *environment.packages]
    description = "\n".join([*packages, *environment.packages_without_dependencies])
    if not stamp.exists() or stamp.read_text() != description:
        subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
        install = [interpreter, "-m", "pip", "install", "--quiet"]
        subprocess.run([*install, *packages], check=True)
        if others := environment.packages_without_dependencies:
            subprocess.run([*install, "--no-deps", *others], check=True)
        stamp.write_text(description)
    return interpreter
