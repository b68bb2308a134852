"""Checks that `opconform ops` reports every operator that fails `torch.library.opcheck`.

opcheck needs sample inputs, so it gets accepted calls from a search with a different seed. Each
call is also checked with `requires_grad` if the operator has a backward or no autograd kernel.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct

import opconform
from opconform.adapters import native
from opconform.adapters.torch.ops.factory import OperatorSelection, TorchBackendFactory
from opconform.conformance.ops.buffers import build_inputs, execute_call
from opconform.conformance.ops.requests import ListOperators
from opconform.conformance.ops.rules.gradient import list_inexact_slots
from opconform.conformance.ops.task import OperatorTask
from opconform.fuzz.operators.calls import Call
from opconform.fuzz.operators.features import has_extreme_values, score_call
from opconform.fuzz.operators.limits import NO_LIMITS
from opconform.fuzz.settings import Settings
from opconform.fuzz.workers.fork_server import AdapterError, ForkServer
from opconform.fuzz.workers.heartbeat import CASE_INDEX, IDLE
from opconform.fuzz.workers.worker import Worker, WorkerCrash
from opconform.runner.rule_registry import get_all_rules

CORPUS_DIRECTORY = Path(__file__).parents[1] / "tests/operator_corpus"
SEARCH_CALL_COUNT = 100
OPCHECK_TIMEOUT_SECONDS = 30


class RunOpcheck(Struct):
    call: Call
    requires_grad: bool

    def _is_valid_sample(self, backend):
        """Return False if a result is NaN, which opcheck takes to differ from itself.

        A sample is also invalid if the operator declares one of its tensors not differentiable.
        """
        for output in execute_call(backend, self.call).results:
            if output.values is not None and (output.values != output.values).any():
                return False
        if self.requires_grad:
            slots = list_inexact_slots(self.call)
            result = backend.execute_with_backward(self.call, build_inputs(self.call), slots, False)
            return not (result.rejection and result.rejection.is_deliberate)
        return True

    def run(self, bench):
        """Return the error of each opcheck test that fails."""
        import torch

        from opconform.adapters.torch.ops import handles, tensors

        inputs = {
            slot: tensors.build_tensor(buffer, "cpu")[0]
            for slot, buffer in build_inputs(self.call).items()
        }
        if self.requires_grad:
            for tensor in inputs.values():
                tensor.requires_grad_(tensor.dtype in (torch.float32, torch.float64))
        operator = bench.target.get_schema(self.call.operator)
        positional, keywords = tensors.build_arguments(
            operator, self.call, tensors.make_converter(inputs, "cpu")
        )
        bench.heartbeat[CASE_INDEX] = 0
        if not self._is_valid_sample(bench.target):
            bench.heartbeat[CASE_INDEX] = IDLE
            return {}
        function = handles.get_overload(operator.name)
        results = torch.library.opcheck(
            function, tuple(positional), keywords, raise_exception=False
        )
        bench.heartbeat[CASE_INDEX] = IDLE
        return {
            test: " ".join(f"{type(error).__name__}: {error}".split())[:160]
            for test, error in results.items()
            if error != "SUCCESS"
        }


def find_samples(worker, operator, settings, sample_count):
    """Return up to `sample_count` calls that `operator` accepts, highest score first."""
    search = OperatorTask(operator, NO_LIMITS, (), ["ops.survives"], settings, {})
    search.run(worker, range(SEARCH_CALL_COUNT), float("inf"))
    # opcheck compares NaN as unequal to NaN, so exclude extreme and NaN values.
    calls = [call for call in search.input_search.round.accepted if not has_extreme_values(call)]
    calls = [call for call in calls if "nan" not in str(call)]
    return sorted(calls, key=score_call, reverse=True)[: 4 * sample_count : 4]


def collect_opcheck_errors(worker, call, requires_grad):
    """Run opcheck on `call` in `worker`, and return its errors by test name."""
    try:
        reply = worker.send_request(RunOpcheck(call, requires_grad), OPCHECK_TIMEOUT_SECONDS)
    except AdapterError as error:
        return {"crash": str(error)}
    return {"crash": reply.failure.actual} if isinstance(reply, WorkerCrash) else reply


def run_opcheck(module, seed, sample_count, has_backward):
    """Return the opcheck errors, by test name, of each failing operator in `module`."""
    errors = defaultdict(dict)
    settings = Settings(seed=seed)
    with TemporaryDirectory() as scratch_directory:
        factory = TorchBackendFactory(OperatorSelection((str(module),)), scratch_directory)
        fork_server = ForkServer(factory, get_all_rules)
        try:
            with Worker(fork_server, settings) as worker:
                for operator in worker.send_query(ListOperators())[0]:
                    needs_grad = has_backward[operator.name] or not operator.has_autograd_kernel
                    for call in find_samples(worker, operator, settings, sample_count):
                        for requires_grad in {False, needs_grad}:
                            call_errors = collect_opcheck_errors(worker, call, requires_grad)
                            errors[operator.name] |= call_errors
        finally:
            fork_server.close()
    return {name: test_errors for name, test_errors in errors.items() if test_errors}


def compare_corpus(name, module, seed, sample_count, case_count):
    """Print a row of the table, and return the operators that only opcheck reports."""
    report = opconform.check_operators(module, seed=seed, cases=case_count)
    statuses = {(result.subject, result.rule): result.status for result in report.results}
    operators = {result.subject for result in report.results}
    reported = {result.subject for result in report.results if result.status == "failed"}
    has_backward = {
        operator: statuses.get((operator, "ops.gradient")) != "unsupported"
        for operator in operators
    }
    errors = run_opcheck(module, seed + 1, sample_count, has_backward)
    # opcheck fails any operator that cannot be compiled. `ops` reports that as unsupported.
    without_fake = {
        operator
        for operator in errors.keys() - reported
        if statuses[operator, "ops.trace"] == "unsupported"
    }
    missed = errors.keys() - reported - without_fake
    columns = (
        operators,
        errors,
        errors.keys() & reported,
        without_fake,
        missed,
        reported - errors.keys(),
    )
    print(f"{name:16}", *(f"{len(column):>14}" for column in columns), flush=True)
    return {operator: errors[operator] for operator in sorted(missed)}


def list_corpora():
    from opconform.adapters.torch.runtime_api import get_shim_flags

    # The kernels of gpu_ops.py need a GPU. Those of unchecked_ops.py have no labels.
    excluded = {CORPUS_DIRECTORY / "gpu_ops.py", CORPUS_DIRECTORY / "unchecked_ops.py"}
    paths = sorted(set(CORPUS_DIRECTORY.glob("*_ops.py")) - excluded)
    library = native.build_shared_library(CORPUS_DIRECTORY / "extension.cpp", get_shim_flags())
    return {path.name: path for path in paths} | {"extension.cpp": library}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "modules", nargs="*", type=Path, help="modules to check instead of the corpora"
    )
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument("--samples", type=int, default=6, help="samples per operator")
    parser.add_argument("--cases", type=int, help="accepted calls per operator for `ops`")
    options = parser.parse_args()
    corpora = {path.name: path for path in options.modules} or list_corpora()
    columns = (
        "operators",
        "opcheck fails",
        "ops fails too",
        "no fake kernel",
        "missed",
        "only ops fails",
    )
    print(f"{'corpus':16}", *(f"{column:>14}" for column in columns))
    missed = {}
    for name, module in corpora.items():
        missed |= compare_corpus(name, module, options.seed, options.samples, options.cases)
    for operator, errors in missed.items():
        print(operator, errors)
    sys.exit(bool(missed))


if __name__ == "__main__":
    # A worker imports `RunOpcheck` by the name of its module.
    from opcheck_parity import main as run_benchmark

    run_benchmark()
