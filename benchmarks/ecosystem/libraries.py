"""The libraries and the environments that libraries.toml describes."""

from pathlib import Path

import msgspec


class Environment(msgspec.Struct, forbid_unknown_fields=True, rename="kebab"):
    packages: list[str]
    packages_without_dependencies: list[str] = []


class Library(msgspec.Struct, forbid_unknown_fields=True):
    environment: str
    module: str
    namespaces: list[str]
    exclude: list[str] = []
    """Globs of the operators that are not measured."""
    variables: dict[str, str] = {}
    """Environment variables for the run."""

    def list_arguments(self):
        """Return the arguments of `opconform ops` that select the library's operators."""
        return [
            self.module,
            *(f"--namespace={namespace}" for namespace in self.namespaces),
            *(f"--exclude={glob}" for glob in self.exclude),
        ]


class Ecosystem(msgspec.Struct, forbid_unknown_fields=True):
    environments: dict[str, Environment]
    libraries: dict[str, Library]


def read_ecosystem():
    path = Path(__file__).with_name("libraries.toml")
    return msgspec.toml.decode(path.read_bytes(), type=Ecosystem)
