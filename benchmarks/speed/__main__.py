"""Measures the speed of the five suites, and prints Markdown tables.

Each part is a module with a function `run_benchmark(rules, options)`.
"""

import argparse
from importlib import import_module
from time import perf_counter

from opconform.runner.rule_registry import select_rules

DEFAULT_PARTS = ("rates", "by_hand", "catches", "workers", "interfaces")


def parse_options():
    parser = argparse.ArgumentParser(prog="benchmarks/speed", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"by default {', '.join(DEFAULT_PARTS)}; or runtimes",
    )
    parser.add_argument(
        "--rule", action="append", default=[], metavar="GLOB", help="only these rules; repeatable"
    )
    parser.add_argument("--seed", type=int, default=1234)
    parser.add_argument(
        "--hypothesis-cases", type=int, default=1000, help="cases per Hypothesis measurement"
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="seeds per fault, and runs for `workers`"
    )
    parser.add_argument("--cap", type=float, default=1.0, help="timeout per fault and seed, in s")
    parser.add_argument(
        "--scale", type=int, nargs="+", default=[1, 10], help="case count factors for `interfaces`"
    )
    parser.add_argument("--verbose", action="store_true", help="add a row per rule and per fault")
    options = parser.parse_args()
    if unknown_parts := set(options.parts) - {*DEFAULT_PARTS, "runtimes"}:
        parser.error(f"unknown part {min(unknown_parts)!r}")
    return options


def main():
    options = parse_options()
    for part in options.parts or DEFAULT_PARTS:
        start_time = perf_counter()
        import_module(part).run_benchmark(select_rules(options.rule), options)
        print(f"`{part}` took {perf_counter() - start_time:.0f} s.\n", flush=True)


main()
