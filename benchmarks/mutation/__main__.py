"""Measure the fraction of the reference's mutants that the rules kill. See docs/figures.md."""

import argparse
import gc
import json
import random
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from hashlib import sha256
from pathlib import Path

import targets
from corpus import CheckCorpus
from labels import Labels
from mutant_runner import MutantResult, MutantRunner
from mutants import iter_mutants
from rich.progress import track
from statements import list_statements

import opconform
from opconform.adapters.native import get_cache_directory
from opconform.runner.rule_registry import select_rules

KILL_OUTCOMES = ("wrong", "crash", "hang", "error")
SAMPLE_SIZE = 500
"""The number of checks run against a labelled mutant, unless `--check` names its class."""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("only", nargs="*", help="a prefix of mutant names, such as tensor/views.py")
    add("--rule", action="append", default=[], help="run only these rules")
    add("--fresh", action="store_true", help="rerun the mutants that an earlier run killed")
    add("--quick", action="store_true", help=f"stop each mutant after {SAMPLE_SIZE} checks")
    add(
        "--check",
        action="append",
        default=[],
        metavar="CLASS",
        help="run every check on this class too",
    )
    add("--confirm", type=int, default=0, metavar="N", help="repeat N kills with `opconform run`")
    add("--json", type=Path, help="write the outcome of each mutant")
    return parser.parse_args()


def run_mutants(arguments, mutants, sources, corpus, labels):
    """Return the result of each of `mutants`. Kills are cached by the mutated file's hash."""
    cache_path = get_cache_directory() / "mutants.json"
    kills = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    runner, results = MutantRunner(corpus, targets.compile_sources(sources)), {}
    try:
        for mutant in track(mutants, "mutants", auto_refresh=False):
            source = sources[mutant.file]
            key = sha256(mutant.apply_to(source).encode()).hexdigest()[:20]
            cached_result = None if arguments.fresh or arguments.rule else kills.get(key)
            label = labels.find_class(mutant.name, corpus.is_reached(mutant.statement_index))
            is_sampled = arguments.quick or (label and label not in arguments.check)
            if cached_result:
                result = MutantResult(*cached_result)
            else:
                result = runner.run_mutant(mutant, source, SAMPLE_SIZE if is_sampled else None)
            if result.outcome != "survived":
                kills[key] = result
            elif not (arguments.rule or is_sampled):
                kills.pop(key, None)
            results[mutant] = (
                MutantResult(label) if label and result.outcome == "survived" else result
            )
    finally:
        cache_path.write_text(json.dumps(kills))
    return results


def confirm_with_cli(results, sources, count):
    """Verify `count` kills and `count // 5` survivors from `results` with `opconform run`."""
    for outcomes, sample_size in (KILL_OUTCOMES, count), (("survived",), count // 5):
        candidates = [mutant for mutant, result in results.items() if result.outcome in outcomes]
        for mutant in random.Random(0).sample(candidates, min(sample_size, len(candidates))):
            outcome, rule, dialect = results[mutant]
            with tempfile.NamedTemporaryFile("w") as file:
                print(mutant.apply_to(sources[mutant.file]), file=file, flush=True)
                options = f"file={mutant.file} path={file.name} dialect={dialect or 'default'}"
                target = f"{targets.__file__}:MutatedReference"
                report = opconform.run(target, rule=rule or "*", option=options.split(), jobs=1)
            if bool(report.exit_code) != (outcome in KILL_OUTCOMES):
                raise SystemExit(f"`opconform run` exits {report.exit_code} on {mutant.name}")
            print(f"confirmed, {outcome}: {mutant.name}")


def print_table(results, labels):
    columns = defaultdict(Counter)
    for mutant, result in results.items():
        package = mutant.file.partition("/")[0] if "/" in mutant.file else "other"
        columns[package][result.outcome] += 1
    columns = dict(sorted(columns.items())) | {"all": sum(columns.values(), Counter())}

    def print_row(title, format_cell):
        print(f"| {title} | {' | '.join(map(format_cell, columns.values()))} |")

    def count_kills(counts):
        return sum(counts[outcome] for outcome in KILL_OUTCOMES)

    def format_score(counts):
        scored_count = count_kills(counts) + counts["survived"]
        return f"{count_kills(counts) / max(scored_count, 1):.1%}"

    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    print_row("mutants", lambda counts: f"{counts.total():,}")
    print_row("killed", lambda counts: f"{count_kills(counts):,}")
    for outcome in "survived", "does not load", *labels.classes:
        title = f"excluded: {outcome}" if outcome in labels.classes else outcome
        print_row(title, lambda counts, outcome=outcome: f"{counts[outcome]:,}")
    print_row("score", format_score)
    print(
        "\nkills:", ", ".join(f"{columns['all'][outcome]:,} {outcome}" for outcome in KILL_OUTCOMES)
    )


def main():
    arguments, labels, sources = parse_arguments(), Labels(), targets.read_sources()
    statements = list_statements(sources)
    prefixes = tuple(arguments.only or [""])
    mutants = [
        mutant
        for file, source in sources.items()
        if any(file.startswith(prefix.partition(" ")[0]) for prefix in prefixes)
        for mutant in iter_mutants(file, source, statements)
        if mutant.name.startswith(prefixes)
    ]
    if unknown_classes := set(arguments.check) - labels.classes.keys():
        sys.exit(f"{min(unknown_classes)} is not one of the classes {', '.join(labels.classes)}")
    if not mutants:
        sys.exit(f"no mutant name starts with any of {arguments.only}")
    warnings.simplefilter("ignore", DeprecationWarning)
    corpus = CheckCorpus(sources, statements, select_rules(arguments.rule))
    gc.freeze()  # otherwise a collection in a forked child would copy every page
    results = run_mutants(arguments, mutants, sources, corpus, labels)
    for mutant, result in results.items():
        if result.outcome == "survived":
            print(
                "survived:" if corpus.is_reached(mutant.statement_index) else "not reached:",
                mutant.name,
            )
    if not arguments.only:
        for pattern in labels.list_stale_patterns([mutant.name for mutant in mutants]):
            print("a label matches no mutant:", pattern)
    print_table(results, labels)
    if arguments.json:
        results_by_name = {mutant.name: result for mutant, result in results.items()}
        arguments.json.write_text(json.dumps(results_by_name, indent=1, ensure_ascii=False))
    confirm_with_cli(results, sources, arguments.confirm)


if __name__ == "__main__":
    main()
