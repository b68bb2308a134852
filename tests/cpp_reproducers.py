"""Build and run C++ reproducers."""

import subprocess


def run_cpp_reproducer(reproducer, directory):
    """Build and run `reproducer` in `directory`, with the command on its second line."""
    directory.mkdir(exist_ok=True)
    (directory / "repro.cpp").write_text(reproducer)
    command = reproducer.splitlines()[1].removeprefix("// ")
    process = subprocess.run(command, shell=True, cwd=directory, capture_output=True, text=True)
    assert (directory / "repro").exists(), process.stderr
    return process
