"""Atheris as a third engine: libFuzzer's coverage-guided inputs drive the generators."""

import gc
import os
import random
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from types import FunctionType

import atheris

from opconform.fuzz.source import Source

_INPUT_BYTES = 256
_SEED_INPUT_COUNT = 32


class ByteSource(Source):
    """Draws from `data`, and returns the simplest choice once `data` is exhausted.

    Each draw consumes whole bytes, so that mutating one byte changes one choice.
    """

    def __init__(self, data):
        self._bytes = iter(data)

    def integer(self, low, high):
        number = next(self._bytes, 0)
        value_count = 256
        while value_count <= high - low:
            number = number << 8 | next(self._bytes, 0)
            value_count <<= 8
        return low + number % (high - low + 1)

    def chance(self, probability):
        return next(self._bytes, 0) >= 256 * (1 - probability)


def list_functions(package):
    """Return every live function that is defined in `package`."""
    return [
        value
        for value in gc.get_objects()
        if type(value) is FunctionType and value.__globals__.get("__name__", "").startswith(package)
    ]


@cache
def instrument_code(code):
    """Patch `code` for coverage. This is slow, and an injected fault changes few code objects."""
    return atheris.patch_code(code, trace_dataflow=True)


def instrument_functions(functions):
    for function in functions:
        function.__code__ = instrument_code(function.__code__)


def create_engine(directory):
    """Return an engine that keeps its corpus in `directory` and runs until the process exits."""

    def run_atheris_engine(rule, run_case, seed, _case_count):
        def run_input(data):
            # libFuzzer runs the empty input before it reads the corpus, which is start-up time.
            if data:
                run_case(rule.cases.generate_case(ByteSource(data)), 0)

        # With an empty corpus, libFuzzer would begin with inputs that are too short for a case.
        corpus_directory = Path(mkdtemp(dir=directory))
        rng = random.Random(seed)
        for index in range(_SEED_INPUT_COUNT):
            (corpus_directory / str(index)).write_bytes(rng.randbytes(_INPUT_BYTES))
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        flags = [f"-seed={seed + 1}", f"-max_len={_INPUT_BYTES}", "-len_control=0", "-verbosity=0"]
        flags.append(f"-artifact_prefix={corpus_directory}/")
        atheris.Setup(["fuzz", str(corpus_directory), *flags], run_input)
        atheris.Fuzz()

    return run_atheris_engine
