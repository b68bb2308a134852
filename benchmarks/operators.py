"""Measures `opconform ops` on the operator corpus, against opcheck, and on PyTorch's operators."""

import argparse
import importlib
import json
import multiprocessing
import sys
import warnings
from pathlib import Path
from time import perf_counter

import opconform
from opconform.conformance.ops.input_search import NON_EMPTY

CORPUS_DIRECTORY = Path(__file__).parents[1] / "tests/operator_corpus"
# The injected fault of each operator, or None if the operator is correct.
EXPECTED_FAULTS = json.loads((CORPUS_DIRECTORY / "truth.json").read_text())
OPCHECK_REPEAT_COUNT = 10
# An operator counts as exercised if it accepts this many non-empty calls.
MIN_EXERCISED_CALLS = 50


def build_samples():
    """Return typical arguments for each operator in basic_ops.py, as a unit test would use."""
    import torch

    def make_tensor(*sizes, requires_grad=False):
        return torch.randn(sizes, requires_grad=requires_grad)

    return {
        "absmax_scale": (make_tensor(4, 16),),
        "bias_gelu": (make_tensor(4, 16), make_tensor(16)),
        "block_exponent": (make_tensor(4, 16),),
        "channel_affine": (make_tensor(2, 3, 8, 8), make_tensor(3), make_tensor(3)),
        "dropout_add": (make_tensor(4, 16), make_tensor(4, 16), 0.25),
        "ema_update_": (make_tensor(4, 16), make_tensor(4, 16), 0.9),
        "fused_add_norm": (make_tensor(4, 16), make_tensor(4, 16)),
        "int8_quantize": (make_tensor(4, 16), 0.05),
        "keep_above": (make_tensor(16), 0.5),
        "log_ratio": (make_tensor(4, 16).abs(), make_tensor(4, 16).abs()),
        "mean_pool": (make_tensor(4, 16, requires_grad=True), 1),
        "pad_to_multiple": (make_tensor(4, 13), 8),
        "peak_to_peak": (make_tensor(4, 16), 1),
        "quat_rotate": (make_tensor(5, 4), make_tensor(5, 3)),
        "rms_norm": (make_tensor(4, 16), make_tensor(16)),
        "rope": (make_tensor(2, 4, 16), make_tensor(4, 8)),
        "scaled_mm": (make_tensor(4, 16), make_tensor(16, 8), make_tensor(8)),
        "segment_sum": (make_tensor(6, 8), torch.tensor([0, 2, 5, 6])),
        "sigmoid_out": (make_tensor(4, 16), make_tensor(4, 16)),
        "split_heads": (make_tensor(2, 4, 16, requires_grad=True), 2),
        "swiglu": (make_tensor(4, 16), make_tensor(4, 16)),
        "swish": (make_tensor(4, 16, requires_grad=True),),
    }


def run_opcheck():
    """Return the operators that fail opcheck, and its inputs per second after a warm-up."""
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(CORPUS_DIRECTORY))
    importlib.import_module("basic_ops")
    samples = build_samples()
    failed_operators = set()
    total_seconds = 0.0
    for name, sample in samples.items():
        operator = getattr(torch.ops.zoo, name).default
        outcomes = torch.library.opcheck(operator, sample, raise_exception=False)
        if any(outcome != "SUCCESS" for outcome in outcomes.values()):
            failed_operators.add(f"zoo::{name}")
        start_time = perf_counter()
        for _ in range(OPCHECK_REPEAT_COUNT):
            torch.library.opcheck(operator, sample, raise_exception=False)
        total_seconds += perf_counter() - start_time
    return failed_operators, OPCHECK_REPEAT_COUNT * len(samples) / total_seconds


def select_faulty_operators(operators):
    return {operator for operator in operators if EXPECTED_FAULTS[operator]}


def format_detection_counts(reported_operators, operators):
    """Return the true positives and the false positives among `operators`, each as "N of M"."""
    faulty_operators = select_faulty_operators(operators)
    return (
        f"{len(reported_operators & faulty_operators)} of {len(faulty_operators)}",
        f"{len(reported_operators - faulty_operators)} of {len(operators - faulty_operators)}",
    )


def collect_reported_operators(report):
    """Return the failing operators. A faulty one counts only if its expected rule fails."""
    operators = set()
    for result in report.results:
        fault = EXPECTED_FAULTS[result.subject]
        if result.is_failing and (not fault or result.rule == f"ops.{fault['rule']}"):
            operators.add(result.subject)
    return operators


def print_row(label, *cells):
    print(f"{label:34}", *(f"{cell:>13}" for cell in cells))


def compare_with_opcheck(seed):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        opcheck_failures, opcheck_rate = pool.apply(run_opcheck)
    report = opconform.check_operators(CORPUS_DIRECTORY / "basic_ops.py", seed=seed, jobs=1)
    operators = {result.subject for result in report.results}
    accepted_count = sum(
        result.reached.get("accepted", 0)
        for result in report.results
        if result.rule == "ops.survives"
    )
    checked_count = sum(result.cases for result in report.results if result.rule != "ops.survives")

    print_row("one core", "faults", "false alarms", "a second", "ratio")
    opcheck_counts = format_detection_counts(opcheck_failures, operators)
    print_row("opcheck, on an ordinary sample", *opcheck_counts, f"{opcheck_rate:,.0f}", "")
    ops_counts = format_detection_counts(collect_reported_operators(report), operators)
    input_counts = {
        "ops, accepted calls": accepted_count,
        "ops, inputs under a rule": checked_count,
    }
    for label, input_count in input_counts.items():
        rate = input_count / report.seconds
        print_row(label, *ops_counts, f"{rate:,.0f}", f"{rate / opcheck_rate:.1f}")


def measure_corpus(file_names, seeds):
    """Print the detection counts and misclassified operators of `file_names` for each seed."""
    paths = [CORPUS_DIRECTORY / file_name for file_name in file_names]
    for seed in seeds:
        start_time = perf_counter()
        report = opconform.check_operators(*paths, seed=seed)
        seconds = perf_counter() - start_time
        operators = {result.subject for result in report.results}
        reported_operators = collect_reported_operators(report)
        true_positives, false_positives = format_detection_counts(reported_operators, operators)
        print(
            f"{'+'.join(file_names)}, seed {seed}: {true_positives} faults, "
            f"{false_positives} false alarms, {seconds:.0f} s",
            *sorted(reported_operators ^ select_faulty_operators(operators)),
        )


def measure_pytorch_operators(seed, *modules, **selection):
    """Print how many selected operators are exercised, and any failure outside the baseline."""
    start_time = perf_counter()
    report = opconform.check_operators(*modules, **selection, seed=seed, baseline="builtin")
    seconds = perf_counter() - start_time
    call_counts = {
        result.subject: result.reached.get(NON_EMPTY, 0)
        for result in report.results
        if result.rule == "ops.survives"
    }
    unexercised = [name for name, count in call_counts.items() if count < MIN_EXERCISED_CALLS]
    failing_operators = {result.subject for result in report.results if result.failures}
    print(
        f"{len(call_counts) - len(unexercised)} of {len(call_counts)} exercised, "
        f"{len(failing_operators)} with failures, in {seconds:.0f} s; "
        f"too few calls: {', '.join(unexercised) or 'none'}"
    )
    for result in report.results:
        if result.is_failing:
            new_messages = [failure.message for failure in result.failures if not failure.known]
            print("  outside the baseline:", result.title, result.reason, *new_messages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["opcheck", "zoo", "second-zoo", "pytorch"])
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--seeds", type=int, default=5, help="number of seeds per corpus")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.seeds)
    for part in options.parts:
        match part:
            case "opcheck":
                compare_with_opcheck(options.seed)
            case "zoo":
                measure_corpus(["basic_ops.py"], seeds)
            case "second-zoo":
                measure_corpus(["faulty_ops.py", "correct_ops.py"], seeds)
            case "pytorch":
                measure_pytorch_operators(options.seed, namespace="aten", tag="core")
                measure_pytorch_operators(options.seed, "torch.ao.quantization.fx._decomposed")


if __name__ == "__main__":
    main()
