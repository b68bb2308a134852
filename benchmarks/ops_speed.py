"""Measures the speed of `opconform ops`, as ratios of two measurements made in one run."""

import argparse
import importlib
import os
import resource
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import NamedTuple

import psutil

from opconform.adapters.operator_selection import OperatorSelection
from opconform.conformance.ops.rules.survives import ACCEPTED
from opconform.fuzz.workers.forked import try_in_fork
from opconform.reports.files import read_report
from opconform.runner.operator_settings import OperatorSettings
from opconform.runner.options import Options
from opconform.runner.session import Session

ROOT = Path(__file__).resolve().parents[1]
CORPUS_DIRECTORY = ROOT / "tests/operator_corpus"
FACTO_SECONDS = 0.1
FACTO_WARM_UP_CALLS = 5
SMALL_OPERATOR = """
import torch


@torch.library.custom_op("mine::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    torch._check(x.is_floating_point())
    return x * factor


@scale.register_fake
def _(x, factor):
    return torch.empty_like(x)
"""
SINGLE_CALL = "import small_ops, torch; torch.ops.mine.scale(torch.ones(3), 2.0)"
# The kernel of this correct operator of the corpus gets a fault: it overwrites its first argument.
CHANGED_OPERATOR = "zoo::log_ratio"
CHANGED_LINE = "    return copy_contiguous(copy_contiguous(p.double() / q.double()).log(), p.dtype)"
FAULTY_LINE = "    p.abs_()\n"


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    """Of all processes together."""


def print_ratio(label, target, duration, base):
    print(
        f"{label}: {duration.wall_seconds / base.wall_seconds:.2f} (target {target}); "
        f"{duration.wall_seconds:.1f} s over {base.wall_seconds:.1f} s; "
        f"CPU {duration.cpu_seconds:.1f} s over {base.cpu_seconds:.1f} s",
        flush=True,
    )


def time_python(arguments, directory, checkout=ROOT):
    """Run Python with the opconform of `checkout`, and with its bytecode cache enabled."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""}
    start_usage, start_time = resource.getrusage(resource.RUSAGE_CHILDREN), perf_counter()
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    wall_seconds, usage = perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert process.returncode in (0, 1) and not process.stderr, process.stdout + process.stderr
    return Duration(wall_seconds, sum(usage[:2]) - sum(start_usage[:2]))


def time_ops(arguments, directory, checkout=ROOT):
    return time_python(["-P", "-m", "opconform", "ops", *arguments], directory, checkout)


def measure_facto_rate(name):
    """Return the calls that FACTO generates and the operator `name` accepts, per CPU second."""
    from facto.inputgen.argtuple.gen import ArgumentTupleGenerator
    from facto.specdb.db import SpecDictDB
    from facto.utils.ops import get_op_overload

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # PyTorch prints warnings from C++
    generator, operator = ArgumentTupleGenerator(SpecDictDB[name]), get_op_overload(name)

    def is_accepted(arguments):
        try:
            operator(*arguments[0], **arguments[1])
        except Exception:
            return False
        return True

    list(map(is_accepted, islice(generator.gen(), FACTO_WARM_UP_CALLS)))
    accepted_count, start_time = 0, process_time()
    while process_time() - start_time < FACTO_SECONDS:
        accepted_count += sum(map(is_accepted, generator.gen()))
    return accepted_count / (process_time() - start_time)


def measure_facto_rates(checkout, step, offset):
    """Return FACTO's rate on every `step`-th operator, except where it fails or crashes."""
    sys.path.insert(0, str(checkout))
    torch = importlib.import_module("torch")
    torch.set_num_threads(1)
    rates = {}
    for name in sorted(importlib.import_module("facto.specdb.db").SpecDictDB)[offset::step]:
        try:
            rate = try_in_fork(lambda name=name: measure_facto_rate(name))
        except Exception:
            rate = None
        if rate:
            rates[f"aten::{name.removesuffix('.default')}"] = rate
        else:
            print(f"  FACTO has no accepted call of {name}, or crashes")
    return rates


def read_cpu_seconds():
    """Return the CPU time of this process, of the fork server and of its ended workers."""
    servers = psutil.Process().children()
    return process_time() + sum(sum(server.cpu_times()[:4]) for server in servers)


def compare_with_facto(options):
    """On both sides, a call is accepted if it raises nothing, and the imports are not timed.

    FACTO's time is that of generating its valid calls and making them, in one process. Its
    repeated calls count. opconform's time is all of a run of `ops.survives` on the operator:
    starting workers, rejected calls, guard pages, inference, and shrinking any crash.
    """
    facto_rates = measure_facto_rates(options.facto, options.step, options.offset)
    globs = tuple(name if "." in name else f"{name}.default" for name in facto_rates)
    selection, rates = OperatorSelection(namespaces=("aten",), globs=globs), {}
    with Session(None, Options(rule=("ops.survives",), jobs=1, seed=options.seed)) as session:
        for task in session.add_operators(selection, OperatorSettings({})):
            start_seconds = read_cpu_seconds()
            (result,) = session.run_tasks([task])
            seconds = read_cpu_seconds() - start_seconds
            if result.status != "unsupported":
                rates[result.subject] = result.reached.get(ACCEPTED, 0) / seconds
    ratios = {name: rate / facto_rates[name] for name, rate in rates.items()}
    lowest = [f"{name} {ratios[name]:.2f}" for name in sorted(ratios, key=ratios.get)[:5]]
    print(
        f"accepted calls per CPU second, over FACTO's, on {len(ratios)} operators: "
        f"median {median(ratios.values()):.2f}, "
        f"geometric mean {geometric_mean(filter(None, ratios.values())):.2f} (target 5); "
        f"medians {median(rates.values()):,.0f} over {median(facto_rates.values()):,.0f}\n"
        f"  {sum(ratio < 2 for ratio in ratios.values())} are under 2; lowest {', '.join(lowest)}",
        flush=True,
    )


def measure_small_operator(options):
    """Both sides include starting Python and all imports. The fastest of each counts."""
    with TemporaryDirectory() as directory:
        Path(directory, "small_ops.py").write_text(SMALL_OPERATOR)
        single_calls, runs = [], []
        for _ in range(options.repeats):
            single_calls.append(time_python(["-c", SINGLE_CALL], directory))
            runs.append(time_ops(["small_ops.py", "--no-corpus"], directory))
    print_ratio(
        "one small operator, over importing and calling it", 1.5, *map(min, (runs, single_calls))
    )


def list_failing_results(report_path):
    return {result.title for result in read_report(report_path).results if result.is_failing}


def measure_operator_corpus(options):
    """Each time is that of a whole default command. The first run also saves its corpus."""
    with TemporaryDirectory() as directory:
        for name in ("basic_ops.py", "kernel_helpers.py"):
            shutil.copy(CORPUS_DIRECTORY / name, directory)
        module, report_path = Path(directory, "basic_ops.py"), Path(directory, "report.json")
        arguments = [module.name, "--json", report_path.name, "--seed", str(options.seed)]
        old_run = time_ops(arguments, directory, options.old.resolve()) if options.old else None
        arguments += ["--corpus", "corpus"]
        first_run = time_ops(arguments, directory)
        first_failures = list_failing_results(report_path)
        if old_run:
            print_ratio(f"the operator corpus, over {options.old}", 0.5, first_run, old_run)
        module.write_text(module.read_text().replace(CHANGED_LINE, FAULTY_LINE + CHANGED_LINE))
        rerun = time_ops(arguments, directory)
        print_ratio("a rerun after one operator changed, over the first", 0.33, rerun, first_run)
        failures = list_failing_results(report_path)
    print(f"  new: {sorted(failures - first_failures)}; lost: {sorted(first_failures - failures)}")
    assert f"ops.schema {CHANGED_OPERATOR}" in failures - first_failures


def main():
    parts = {
        "facto": compare_with_facto,
        "small": measure_small_operator,
        "corpus": measure_operator_corpus,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--facto", type=Path, help="a checkout of meta-pytorch/FACTO")
    parser.add_argument("--old", type=Path, help="a checkout of an earlier opconform")
    parser.add_argument("--step", type=int, default=1, help="take every N-th operator of FACTO")
    parser.add_argument("--offset", type=int, default=0, help="the index of the first of those")
    parser.add_argument("--repeats", type=int, default=3, help="runs of the small operator")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if "facto" in options.parts and not (options.facto and (options.facto / "facto").is_dir()):
        parser.error("the part `facto` needs --facto DIR, a checkout of meta-pytorch/FACTO")
    for part in options.parts:
        parts[part](options)


if __name__ == "__main__":
    main()
