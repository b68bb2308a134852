"""Fuzzing of a reader with mutated inputs. Any unexpected exception or timeout is a failure."""

import traceback
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import NamedTuple

from bad_input.limits import CpuTimeExceeded, limit_resources
from bad_input.readers import EXPECTED_ERRORS, READERS


class FuzzResult(NamedTuple):
    data: bytes
    outcome: str
    """`read`, `refused`, or else the exception type and its source location."""


def run_reader(name, data):
    try:
        with limit_resources():
            READERS[name].read(data)
    except EXPECTED_ERRORS:
        return "refused"
    except (Exception, CpuTimeExceeded) as error:
        frames = traceback.extract_tb(error.__traceback__)
        product_frames = [frame for frame in frames if "/opconform/" in frame.filename]
        last_frame = (product_frames or frames)[-1]
        return f"{type(error).__name__} at {last_frame.filename}:{last_frame.lineno}"
    return "read"


def fuzz_reader(name, seed) -> Iterator[FuzzResult]:
    reader = READERS[name]
    samples = reader.load_samples()
    for index in count():
        rng = Random(f"{seed} {name} {index}")
        data = reader.mutate(rng, rng.choice(samples))
        yield FuzzResult(data, run_reader(name, data))
