"""Measure `opconform ops` on the `autograd.Function` classes of two Triton libraries, on the CPU.

Arguments after `--` are passed to `opconform ops`.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from environments import PROJECT_DIRECTORY
from failure_labels import read_labels
from running import run_operators, split_arguments
from summary import measure_report, print_details, print_table

from opconform.reports.files import read_report

EXAMPLE_DIRECTORY = Path(__file__).with_name("kernel_examples")
LIBRARIES = {
    "liger-kernel": ("liger_kernel.ops", "liger_calls.py"),
    "fla-core": ("fla", "fla_calls.py"),
}
"""By distribution, the package of the checked functions, and their examples."""
RELEASES = ("liger-kernel==0.8.7", "fla-core==0.6.2", "liger-kernel==0.5.10")
MIN_VALID_CALLS = 5


def install_release(release):
    directory = PROJECT_DIRECTORY / ".venv" / "kernels" / release
    if not directory.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*install, directory, release, "einops"], check=True)
    return directory


def list_sources(package, examples, directory):
    """Return the functions that `examples` calls, and that the release in `directory` has."""
    sources = []
    for module, name in re.findall(r'^    "([\w.]+):(\w+)"', examples.read_text(), re.MULTILINE):
        file = directory / f"{package}.{module}".replace(".", "/")
        if (file := file.with_suffix(".py")).exists() and f"class {name}(" in file.read_text():
            sources.append(f"{package}.{module}:{name}")
    return sources


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("releases", nargs="*", default=RELEASES, help="such as liger-kernel==0.8.7")
    add("--reports", type=Path, default=PROJECT_DIRECTORY / ".venv" / "ecosystem-reports")
    add("--no-examples", action="store_true", help="find the calls by probing")
    add("--summarize", action="store_true", help="summarize the existing reports, and run nothing")
    words, ops_arguments = split_arguments()
    arguments = parser.parse_args(words)
    measurements = {}
    for release in arguments.releases:
        name = release.replace("==", "-")
        report_path = arguments.reports.absolute() / f"{name}.json"
        if not arguments.summarize:
            package, examples_name = LIBRARIES[release.partition("==")[0]]
            directory, examples = install_release(release), EXAMPLE_DIRECTORY / examples_name
            command = [*list_sources(package, examples, directory), "--cases=8", *ops_arguments]
            if not arguments.no_examples:
                command.append(f"--examples={examples}")
            run_operators(sys.executable, command, report_path, {}, [directory])
        measurements[name] = measure_report(name, read_report(report_path), read_labels(name))
        print_details(measurements[name], MIN_VALID_CALLS)
    print_table(measurements, MIN_VALID_CALLS)


if __name__ == "__main__":
    main()
