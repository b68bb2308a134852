"""Runs each engine's case loop as a worker does, but without a supervisor.

An engine is a function of `(rule, run_case, seed, case_count)`.
"""

import gc
import math
import os
import pickle
import traceback

from opconform.fuzz.engine.batches import Batch, run_batch
from opconform.fuzz.engine.hypothesis_driver import run_hypothesis_batch, sample_cases
from opconform.fuzz.settings import Settings


def run_fast_engine(rule, run_case, seed, case_count):
    completed_count = 0
    while completed_count < case_count:
        batch = _build_batch(range(completed_count, case_count), seed)
        completed_count += run_batch(rule, batch, run_case).completed_count


def run_hypothesis_engine(rule, run_case, seed, case_count):
    run_hypothesis_batch(rule, _build_batch(range(case_count), seed), run_case)


def _build_batch(indices, seed):
    return Batch(indices, Settings(seed=seed), (), (), math.inf)


def warm_up_hypothesis():
    """Run Hypothesis once, because its first run scans every loaded module."""
    sample_cases(lambda source: [source.integer(0, 999) for _ in range(20)], "start-up", 30)


def call_in_fork(function, *arguments):
    """Return `function(exit_with_result, *arguments)`, computed in a forked process.

    The fork prevents one measurement from warming caches for the next. `function` may call
    `exit_with_result(result)` to return immediately from any call depth.
    """
    read_fd, write_fd = os.pipe()

    def exit_with_result(result):
        os.write(write_fd, pickle.dumps(result))
        os._exit(0)

    pid = os.fork()
    if pid == 0:
        try:
            gc.freeze()
            exit_with_result(function(exit_with_result, *arguments))
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    os.close(write_fd)
    with os.fdopen(read_fd, "rb") as pipe:
        pickled_result = pipe.read()
    os.waitpid(pid, 0)
    assert pickled_result, f"{function.__name__} failed"
    return pickle.loads(pickled_result)
