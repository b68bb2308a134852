"""Measures the figures in docs/reports.md. Exits 1 if a target is missed or the page has errors.

python benchmarks/reports.py [speed] [browser] [pictures]

`browser` and `pictures` need Chromium, which `make browser` installs.
`pictures` regenerates the pictures in docs/ from real runs.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from msgspec.structs import replace

import opconform
from opconform.reports.render.operator_notes import group_by_operator
from opconform.reports.render.outputs import write_outputs
from opconform.runner.figures import draw_failure

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))

from browser import launch_browser, record_problems  # noqa: E402

RESULT_COUNT = 10_000
MAX_RENDER_SECONDS = 3
MAX_SECONDS_BY_OPERATOR_COUNT = {2_000: 1, 20_000: 10}
REPEAT_COUNT = 3
PICTURED_TARGETS = ("numpy", "onnx", "onnxruntime", "executorch")
WAIT_FOR_FRAME = """async () => {
    await rendered.drawer;
    await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
}"""


def repeat_results(results):
    """Return `RESULT_COUNT` results that cycle through `results`, with a subject for each cycle."""
    repeated_results = islice(cycle(results), RESULT_COUNT)
    return [
        replace(result, subject=f"zoo::op{index // len(results)}")
        for index, result in enumerate(repeated_results)
    ]


def repeat_operators(report, operator_count):
    """Return `report` with its operators repeated under `operator_count` names."""
    groups = islice(cycle(group_by_operator(report.results).values()), operator_count)
    results = [
        replace(result, subject=f"{result.subject}_{index}")
        for index, group in enumerate(groups)
        for result in group
    ]
    return replace(report, results=results)


def check_corpus_operators():
    return opconform.check_operators(str(ROOT / "tests/operator_corpus/basic_ops.py"))


def check_speed(report, directory):
    """Time each output format for `report`, and for a variant with one failure in every result."""
    failing_results = [
        replace(result, failures=result.failures[:1])
        for result in report.results
        if result.failures
    ]
    durations = [
        time_slowest_format(replace(report, results=repeat_results(results)), directory)
        for results in (report.results, failing_results)
    ]
    return max(durations) <= MAX_RENDER_SECONDS


def time_slowest_format(report, directory):
    """Print the median time to convert `report` to each format, and return the longest."""
    write_outputs(report, json=directory / "in.json")
    failure_count = sum(len(result.failures) for result in report.results)
    print(f"{RESULT_COUNT:,} results, {failure_count:,} failures")
    max_seconds = 0
    for flag in ("json", "junit", "markdown", "html"):
        command = [sys.executable, "-m", "opconform", "report", "in.json", f"--{flag}", flag]
        durations = []
        for _ in range(REPEAT_COUNT):
            start_time = time.perf_counter()
            process = subprocess.run(command, cwd=directory, capture_output=True)
            durations.append(time.perf_counter() - start_time)
            assert process.returncode == 1 and not process.stderr, process.stderr
        seconds = statistics.median(durations)
        max_seconds = max(max_seconds, seconds)
        print(f"--{flag:9} {seconds:.1f} s  {(directory / flag).stat().st_size / 1e6:.1f} MB")
    return max_seconds


def check_browser(report, directory):
    """Time the page of `report` at each number of operators. Return whether it is fast enough."""
    path, is_fast = directory / "page.html", True
    with launch_browser() as browser:
        page = browser.new_page()
        problems = record_problems(page)
        for operator_count, max_seconds in MAX_SECONDS_BY_OPERATOR_COUNT.items():
            large_report = repeat_operators(report, operator_count)
            write_outputs(large_report, html=path, figure=draw_failure)
            failure_count = sum(len(result.failures) for result in large_report.results)
            print(
                f"{operator_count:,} operators, {len(large_report.results):,} results, "
                f"{failure_count:,} failures, {path.stat().st_size / 1e6:.1f} MB"
            )
            rounds = [dict(time_page_actions(page, path)) for _ in range(REPEAT_COUNT)]
            for name in rounds[0]:
                seconds = statistics.median(durations[name] for durations in rounds)
                print(f"  {name:18} {seconds:.2f} s")
                is_fast &= seconds <= max_seconds
    print(*problems, sep="\n", end="")
    return is_fast and not problems


def time_page_actions(page, path):
    """Yield the name of each action on the page at `path`, and the time until the next frame."""

    def time_action(action):
        start_time = time.perf_counter()
        action()
        page.evaluate(WAIT_FOR_FRAME)
        return time.perf_counter() - start_time

    def time_navigation(fragment):
        return time_action(lambda: page.evaluate("fragment => navigate(fragment)", fragment))

    page.goto("about:blank")
    yield "open", time_action(lambda: page.goto(path.as_uri()))
    yield "search", time_navigation("#?q=norm*")
    yield "filter by status", time_navigation("#?view=failures&status=new")
    link = page.evaluate("document.querySelector('.failure').hash")
    yield "open a failure", time_navigation(link)
    page.goto("about:blank")
    yield "open at a link", time_action(lambda: page.goto(path.as_uri() + link))


def save_picture(report, name, fragment, size, directory):
    path = directory / f"{name}.html"
    write_outputs(report, html=path, figure=draw_failure)
    with launch_browser() as browser:
        page = browser.new_page(viewport=dict(zip(("width", "height"), size, strict=True)))
        page.goto(path.as_uri() + fragment)
        page.evaluate(WAIT_FOR_FRAME)
        page.screenshot(path=ROOT / f"docs/{name}.png")


def save_pictures(target_report, operator_report, directory):
    save_picture(target_report, "matrix", "", (1100, 860), directory)
    save_picture(operator_report, "operators", "", (1100, 860), directory)
    fragment = "#ops.layout%20zoo::channel_affine"
    save_picture(operator_report, "failure", fragment, (760, 860), directory)


def main(parts):
    results = []
    operator_report = check_corpus_operators() if {"browser", "pictures"} & {*parts} else None
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        if "pictures" in parts:
            save_pictures(opconform.run(*PICTURED_TARGETS, cases=200), operator_report, directory)
        if "speed" in parts:
            report = opconform.run("torch", cases=100, rule=["schema.*", "dispatch.*", "tensor.*"])
            results.append(check_speed(report, directory))
        if "browser" in parts:
            results.append(check_browser(operator_report, directory))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["speed"]))
