"""Execution of one mutant in a child process, until a check that it can affect fails."""

import mmap
import os
import resource
import signal
import warnings
from itertools import chain
from typing import NamedTuple

import psutil
from targets import load_package, make_targets

from opconform.fuzz.rule import MismatchError, UnexercisedError
from opconform.fuzz.settings import Settings

# A child's exit code is the index of its outcome.
_OUTCOMES = ("survived", "wrong", "crash", "error", "does not load")
_INTERNAL_ERROR_EXIT_CODE = len(_OUTCOMES)


class MutantResult(NamedTuple):
    outcome: str
    """One of `_OUTCOMES`, or "hang". "error" is a return value of the wrong type."""
    rule: str = ""
    dialect: str = ""


class MutantRunner:
    def __init__(self, corpus, code):
        self._corpus, self._code = corpus, code
        # In shared memory, so that the parent can read which batch a child crashed in.
        self._current_batch = memoryview(mmap.mmap(-1, 8)).cast("q")
        self._killing_batches = {}

    def run_mutant(self, mutant, source, max_checks=None):
        """Apply `mutant` to `source` and run at most `max_checks` checks, or all if None."""
        if not self._corpus.is_reached(mutant.statement_index):
            return MutantResult("survived")
        killing_batches = self._killing_batches.setdefault(mutant.statement_index, [])
        self._current_batch[0] = -1
        child_pid = os.fork()
        if child_pid == 0:
            try:
                outcome = self._run_checks(mutant, source, killing_batches, max_checks)
                os._exit(_OUTCOMES.index(outcome))
            finally:
                os._exit(_INTERNAL_ERROR_EXIT_CODE)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        if exit_code == _INTERNAL_ERROR_EXIT_CODE:
            raise SystemExit(f"the benchmark's child process failed on {mutant.name}")
        outcome = _OUTCOMES[exit_code] if exit_code >= 0 else "crash"
        if outcome == "survived":
            return MutantResult(outcome)
        if self._current_batch[0] < 0:
            return MutantResult("does not load")
        killing_batch = self._current_batch[0]
        if killing_batch not in killing_batches:
            killing_batches.append(killing_batch)
        return MutantResult(
            "hang" if exit_code == -signal.SIGPROF else outcome,
            *self._corpus.get_origin(killing_batch),
        )

    def _run_checks(self, mutant, source, killing_batches, max_checks):
        settings, corpus = Settings(), self._corpus
        memory_limit = psutil.Process().memory_info().vms + settings.memory_limit_mb * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
        warnings.simplefilter("ignore")
        # Processor time, so that a busy machine does not turn a survivor into a hang.
        signal.setitimer(signal.ITIMER_PROF, settings.timeout)
        code = compile(mutant.apply_to(source), mutant.file, "exec")
        try:
            targets = make_targets(load_package(self._code | {mutant.file: code}))
        except Exception:
            return "does not load"
        check_count = 0
        # A batch that killed another mutant of this statement is the most likely to kill this one.
        for batch in chain(killing_batches, corpus.find_batches(mutant.statement_index)):
            signal.setitimer(signal.ITIMER_PROF, settings.timeout)
            self._current_batch[0] = batch
            _, dialect = corpus.get_origin(batch)
            target = targets[dialect]
            for check in corpus.load_checks(batch):
                try:
                    check.verify(target)
                except MismatchError:
                    return "wrong"
                except UnexercisedError:
                    continue
                except Exception as error:
                    return "crash" if target.raised_by_runtime(error) else "error"
                if batch not in killing_batches:
                    check_count += 1
                if check_count == max_checks:
                    return "survived"
        return "survived"
