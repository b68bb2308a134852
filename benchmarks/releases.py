"""Runs the suite on older runtime releases, and prints `opconform diff` for each consecutive pair.

The installed release is included in version order. Releases and reports are cached in the
directory that --folder names.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

from packaging.version import InvalidVersion, Version

from opconform.adapters.native import get_cache_directory
from opconform.adapters.targets import BUILT_IN_TARGETS
from opconform.reports.files import read_report

ROOT = Path(__file__).resolve().parents[1]
RELEASES = {
    "executorch": "0.5.0 0.6.0 0.7.0 1.0.1 1.1.0 1.2.0 1.3.1 1.4.1 1.5.1",
    "onnx": "1.17.0 1.19.1 1.22.0",
    "onnxruntime": "1.21.0 1.23.2 1.27.0",
    "torch": "2.8.0 2.10.0 2.12.1",
}
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]


def build_install_commands(runtime, release, prefix, use_pip):
    """Return the commands that install `release` of `runtime` into the directory `prefix`."""
    if runtime == "torch" and not use_pip and shutil.which("micromamba"):
        # conda-forge has CPU builds, whereas each default pip build adds several GB of CUDA.
        python = f"python={sys.version_info.major}.{sys.version_info.minor}"
        command = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge"]
        command += ["--root-prefix", prefix.parent / "mamba", "--prefix", prefix]
        command += [python, "pip", f"pytorch={release}=cpu*"]
        return [command, [prefix / "bin/python", *PIP_INSTALL, "--editable", ROOT]]
    flags = [] if runtime == "torch" else ["--no-deps"]
    return [[sys.executable, *PIP_INSTALL, *flags, "--target", prefix, f"{runtime}=={release}"]]


def install_release(runtime, release, cache_directory, use_pip):
    """Install `release` of `runtime` unless it is in `cache_directory`, and return its prefix."""
    prefix = cache_directory / f"{runtime}-{release}"
    stamp_file = prefix / "installed.stamp"
    if not stamp_file.exists():
        shutil.rmtree(prefix, ignore_errors=True)
        for command in build_install_commands(runtime, release, prefix, use_pip):
            if subprocess.run(command).returncode:
                sys.exit(f"{runtime} {release} could not be installed")
        stamp_file.touch()
    return prefix


def run_suite(runtime, prefix, report_path, job_count):
    """Run the suite on the release in `prefix`, or on the installed one if `prefix` is None."""
    python = sys.executable
    flags = ["-j", str(job_count)] if job_count else []
    environment = dict(os.environ)
    if prefix and runtime == "executorch":
        flags += ["-o", f"root={prefix / runtime}"]
    elif prefix and (prefix / "conda-meta").exists():
        python = prefix / "bin/python"
    elif prefix:
        search_path = filter(None, [str(prefix), environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join(search_path)
    report_path.unlink(missing_ok=True)
    command = [python, "-m", "opconform", "run", runtime, *flags, "--json", report_path]
    # The report directory has no settings file, so every setting has its default value.
    process = subprocess.run(
        command, cwd=report_path.parent, env=environment, capture_output=True, text=True
    )
    if report_path.exists():
        statuses = Counter(result.status for result in read_report(str(report_path)).results)
        summary = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    else:
        summary = process.stderr.strip()
    print(f"{report_path.stem}: {summary}", flush=True)


def parse_releases(specifiers, parser):
    """Return the versions of each runtime that the RUNTIME[==RELEASE] `specifiers` select."""
    releases = {}
    for specifier in specifiers or RELEASES:
        runtime, _, release = specifier.partition("==")
        if runtime not in RELEASES:
            parser.error(f"unknown runtime {runtime!r}; expected one of {', '.join(RELEASES)}")
        target = BUILT_IN_TARGETS[runtime]
        if not target.is_installed:
            parser.error(f"{runtime} is not installed; run `{target.install_command}`")
        try:
            versions = map(Version, [release] if release else RELEASES[runtime].split())
            releases.setdefault(runtime, set()).update(versions)
        except InvalidVersion:
            parser.error(f"invalid version {release!r}")
    return releases


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("releases", nargs="*", metavar="RUNTIME[==RELEASE]")
    parser.add_argument(
        "--folder", dest="directory", type=Path, help="the default is in opconform's cache"
    )
    parser.add_argument("--reuse", action="store_true", help="reuse existing reports")
    parser.add_argument("--pip", action="store_true", help="use pip for PyTorch, not conda-forge")
    parser.add_argument("-j", "--jobs", type=int)
    options = parser.parse_args()
    releases = parse_releases(options.releases, parser)
    cache_directory = (options.directory or get_cache_directory() / "releases").absolute()
    (cache_directory / "reports").mkdir(parents=True, exist_ok=True)
    exit_code = 0
    for runtime, versions in releases.items():
        installed_version = Version(BUILT_IN_TARGETS[runtime].get_version({}) or "0")
        report_paths = []
        for version in sorted({*versions, installed_version}):
            report_path = cache_directory / "reports" / f"{runtime}-{version}.json"
            if not (options.reuse and report_path.exists()):
                prefix = None
                if version != installed_version:
                    prefix = install_release(runtime, version, cache_directory, options.pip)
                run_suite(runtime, prefix, report_path, options.jobs)
            if report_path.exists():
                report_paths.append(report_path)
            else:
                exit_code = 2
        for old_path, new_path in pairwise(report_paths):
            print(flush=True)
            subprocess.run([sys.executable, "-m", "opconform", "diff", old_path, new_path])
        print()
    return exit_code


if __name__ == "__main__":
    sys.exit(main())
