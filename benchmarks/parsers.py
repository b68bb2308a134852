"""Fuzzes opconform's own parsers under memory and time limits. Exits 1 if any of them fails."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from pathlib import Path
from time import monotonic

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from bad_input.campaign import fuzz_reader
from bad_input.readers import READERS


def collect_outcomes(reader_name, seed, time_limit, input_count):
    """Return the number of inputs and the shortest input for each outcome of `reader_name`.

    Stop after `input_count` inputs if that is set, and otherwise after `time_limit` seconds.
    """
    counts = Counter()
    shortest_inputs = {}
    deadline = monotonic() + time_limit
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for data, outcome in fuzz_reader(reader_name, seed):
            counts[outcome] += 1
            shortest_inputs[outcome] = min(shortest_inputs.get(outcome, data), data, key=len)
            if counts.total() == input_count or (not input_count and monotonic() > deadline):
                break
    return counts, shortest_inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", help=f"any of: {', '.join(READERS)} [all]")
    parser.add_argument("--seconds", type=float, default=20, help="time limit per reader [20]")
    parser.add_argument("--inputs", type=int, help="inputs per reader, instead of a time limit")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown_readers := set(options.readers) - READERS.keys():
        parser.error(f"unknown reader {min(unknown_readers)!r}")
    output_directory = None
    for name in options.readers or READERS:
        counts, shortest_inputs = collect_outcomes(
            name, options.seed, options.seconds, options.inputs
        )
        print(f"{name:16} {counts.pop('read', 0):7,} read {counts.pop('refused', 0):7,} refused")
        for index, (failure, count) in enumerate(counts.items()):
            if output_directory is None:
                output_directory = Path(tempfile.mkdtemp(prefix="opconform-inputs-"))
            path = output_directory / f"{name}-{index}"
            path.write_bytes(shortest_inputs[failure])
            print(f"  {count} times {failure}; shortest input: {path}", flush=True)
    return 0 if output_directory is None else 1


if __name__ == "__main__":
    sys.exit(main())
