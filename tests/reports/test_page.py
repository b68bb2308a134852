"""The HTML report in Chromium: its counts, links, history, keyboard use and copying."""

import json
from itertools import count

import pytest
from browser import launch_browser, record_problems
from msgspec.structs import replace
from paths import ROOT
from playwright.sync_api import expect
from report_helpers import ESCAPED_TEXT, UNSAFE_TEXT, make_failure, make_report, make_result

from opconform.reports.files import read_report
from opconform.reports.marks import ComparedElement, MarkedTensor, StrayAccess
from opconform.reports.model import SourceLocation
from opconform.reports.render.outputs import write_outputs
from opconform.runner.figures import draw_failure

pytestmark = pytest.mark.xdist_group("page")
STORED_DIRECTORY = ROOT / "tests/stored/format_1"
DESKTOP_SIZE = {"width": 1100, "height": 640}
ROW_NAMES = ".matrix th[scope=row] a code"
CASE = {"call": {"operator": "mine::a", "arguments": {}}}
TARGETS_REPORT = make_report(
    make_result("schema.passes", target="alpha", cases=300, statement="Prints `int[]` again."),
    make_result(
        "schema.passes", "unsupported", "beta", reason="no parser", missing_methods=[["parse"]]
    ),
    make_result(
        "tensor.index",
        "failed",
        "alpha",
        cases=300,
        failures=[
            make_failure(
                what="fresh",
                count=130,
                dialect_changes={"tensor.wraps": True},
                actual="overflow",
                repro="print('alpha')",
            ),
            make_failure(what="old", count=2, known=True, reason="triaged"),
        ],
    ),
    make_result(
        "tensor.index",
        "failed",
        "beta",
        cases=300,
        failures=[make_failure(what=what, repro=f"print('beta {what}')") for what in ("a", "b")],
    ),
    make_result("opset.lost", "unsupported", "beta", lost=True, reason="no loader"),
    make_result("opset.idle", "unexercised", "beta", discarded={"too large": 40}),
    shard=(1, 2),
)


def make_operator_result(name, rule, failure_count=0, **fields):
    failures = [make_failure(what=str(index)) for index in range(failure_count)]
    status = "failed" if failures else "passed"
    return make_result(f"ops.{rule}", status, subject=f"mine::{name}", failures=failures, **fields)


OPERATORS_REPORT = make_report(
    *(make_operator_result(f"correct_{index}", "padding", cases=5) for index in range(60)),
    make_operator_result("add", "validation", 3, constraints={"x.dim() == 2": "not checked"}),
    make_operator_result("add", "layout", cases=9, discarded={"too slow": 7}),
    make_operator_result("bad", "layout", 1),
    make_operator_result("worst", "layout", 2),
)


@pytest.fixture(scope="module")
def shared_page():
    with launch_browser() as browser:
        page = browser.new_page(viewport=DESKTOP_SIZE, permissions=["clipboard-read"])
        yield page, record_problems(page)


@pytest.fixture
def page(shared_page):
    page, problems = shared_page
    problems.clear()
    yield page
    assert problems == []


@pytest.fixture
def open_report(page, tmp_path):
    numbers = count()

    def open_report(report, fragment=""):
        path = tmp_path / f"{next(numbers)}.html"
        write_outputs(report, html=path, figure=draw_failure)
        page.goto(path.as_uri() + fragment)

    return open_report


def get_texts(page, selector):
    script = """async selector => {
        await rendered.drawer;
        return queryAll(selector).map(element => element.textContent);
    }"""
    return page.evaluate(script, selector)


def click_element(page, selector):
    """Click by script. A real click waits for several frames, which takes most of the time."""
    script = """async selector => {
        await rendered.drawer;
        document.querySelector(selector).click();
    }"""
    page.evaluate(script, selector)


def set_fragment(page, fragment):
    page.evaluate(
        """fragment => new Promise(resolve => {
            addEventListener("hashchange", resolve, {once: true});
            location.hash = fragment;
        })""",
        fragment,
    )


def copy_with_button(page, selector):
    """Click the button at `selector`, wait for its brief confirmation, and read the clipboard."""
    script = """button => {
        window.outcome = new Promise(resolve => {
            const observer = new MutationObserver(() => resolve(button.dataset.outcome));
            observer.observe(button, {attributeFilter: ["data-outcome"]});
        });
    }"""
    page.eval_on_selector(selector, script)
    page.click(selector)
    assert page.evaluate("outcome") == "Copied"
    return page.evaluate("navigator.clipboard.readText()")


def get_fragment(page):
    return page.evaluate("location.hash")


@pytest.mark.parametrize("name", ["rules_report.json", "operators_report.json"])
def test_counts_and_links_agree_with_the_json(page, open_report, name):
    results = json.loads((STORED_DIRECTORY / name).read_text())["results"]
    failures = [(result, failure) for result in results for failure in result["failures"]]
    open_report(read_report(STORED_DIRECTORY / name))
    assert sum(map(int, get_texts(page, "#targets .count"))) == len(failures) == 9
    assert get_texts(page, "#targets td.number") == [f"{sum(item['cases'] for item in results):,}"]
    row_names = {result["subject"] or result["rule"] for result in results}
    assert sorted(get_texts(page, ROW_NAMES)) == sorted(row_names)
    cell_counts = [int(text.split()[0]) for text in get_texts(page, ".matrix td.failed")]
    expected_counts = [len(result["failures"]) for result in results if result["failures"]]
    assert sorted(cell_counts) == sorted(expected_counts)

    click_element(page, "#targets a.count")
    click_element(page, ".failure")
    cards = []
    for _ in failures:
        cards.append(get_texts(page, ".origin a:last-of-type, .card .input, .card .reproducer"))
        click_element(page, "#next")
    assert sorted(cards) == sorted(
        [result["rule"], failure["input"], failure["repro"].rstrip("\n")]
        for result, failure in failures
    )


def test_each_word_has_one_unit_and_each_cell_opens_its_own_target(page, open_report):
    open_report(TARGETS_REPORT)
    assert get_texts(page, "#targets .count") == ["1", "1", "2", "0"]
    assert get_texts(page, ".matrix td.failed :is(b, small)") == [
        *("1 new failure", "132 of 300 cases failed"),
        *("2 new failures", "2 of 300 cases failed"),
    ]
    assert {"↓lost", "?unexercised", "not run"} < set(get_texts(page, "#legend li"))
    assert get_texts(page, ".matrix small code") == ["int[]"]
    page.click("td.failed [data-column=beta]")
    assert get_texts(page, ".origin") == ["tensor.index on beta 1"] * 2
    assert copy_with_button(page, "[data-copy=reproducer] >> nth=0") == "print('beta a')\n"
    link = copy_with_button(page, "[data-copy=link] >> nth=1")
    later_report = replace(TARGETS_REPORT, results=TARGETS_REPORT.results[::-1])
    open_report(later_report, link[link.index("#") :])
    assert get_texts(page, ".reproducer") == ["print('beta b')"]


def test_filters_and_search(page, open_report):
    open_report(TARGETS_REPORT)
    for query, rule_ids, failure_count in [
        ("suite=opset", ["opset.lost", "opset.idle"], 0),
        ("q=tensor.*", ["tensor.index"], 4),
        ("q=*.?dle", ["opset.idle"], 0),
        ("q=ALPHA+index", ["tensor.index"], 2),
        ("q=overflow", ["tensor.index"], 1),
        ("q=overflow&target=beta", [], 0),
        ("q=parser&target=alpha", [], 0),
        ("q=%22no+parser%22", ["schema.passes"], 0),
        ("q=(", [], 0),
        ("status=known", ["tensor.index"], 1),
        ("status=failing&target=beta", ["tensor.index", "opset.lost", "opset.idle"], 2),
        ("target=removed", [], 0),
    ]:
        set_fragment(page, f"#?{query}")
        assert get_texts(page, ROW_NAMES) == rule_ids, query
        assert get_texts(page, "#view\\:failures small") == [str(failure_count)], query
    assert get_texts(page, "[name=target] :checked") == ["removed (not in this report)"]
    set_fragment(page, "#?status=known")
    assert get_texts(page, ".matrix td b") == ["1 known failure"]


def test_reload_and_back_restore_filters_selection_and_theme(page, open_report):
    open_report(TARGETS_REPORT)
    page.select_option("[name=target]", "beta")
    page.keyboard.press("/")
    page.keyboard.type("opset")
    click_element(page, "td.lost a")
    assert get_fragment(page) == "#opset.lost/beta?q=opset&target=beta"
    click_element(page, "#theme")
    page.reload()
    expect(page.locator("#drawer .reason")).to_contain_text("no loader")
    assert page.evaluate("document.documentElement.style.colorScheme") == "dark"
    page.evaluate("localStorage.clear()")
    for search, target, row_count in [("opset", "beta", 2), ("", "beta", 4), ("", "", 4)]:
        page.go_back()
        expect(page.locator("#drawer")).to_be_hidden()
        expect(page.locator("[name=q]")).to_have_value(search)
        expect(page.locator("[name=target]")).to_have_value(target)
        assert len(get_texts(page, ROW_NAMES)) == row_count
    assert get_texts(page, ".matrix thead .target") == ["alpha", "beta"]


def test_stale_links_and_missing_results_are_explained(page, open_report):
    open_report(TARGETS_REPORT)
    for fragment, text, card_count in [
        ("#tensor.index/alpha/00000000", "that failure is not in this report", 2),
        ("#tensor.index/gamma", "no tensor.index on gamma", 0),
        ("#tensor.%E0", "no tensor.%E0", 0),
    ]:
        set_fragment(page, fragment)
        assert text in get_texts(page, "#drawer [role=alert]")[0]
        assert len(get_texts(page, ".card")) == card_count
    set_fragment(page, "#tensor.index/alpha")
    assert "set tensor.wraps to true" in get_texts(page, ".is-dialect")[0]
    set_fragment(page, "#?view=unchecked")
    expect(page.locator("#guidance li")).to_contain_text("parse")
    assert get_texts(page, "#view .omission :is(b, p)") == [
        *("1 rule", "no loader"),
        *("1 rule", "ran, but checked too little"),
        *("1 rule", "no parser"),
        *("2 rules", "its cases are in another shard"),
        *("40 cases of 1 rule", "too large"),
    ]


def test_operators_are_ranked_and_reachable_by_keyboard(page, open_report):
    open_report(OPERATORS_REPORT)
    assert get_texts(page, ROW_NAMES)[:3] == ["mine::worst", "mine::bad", "mine::add"]
    assert get_texts(page, "#targets .count") == ["3", "3", "0"]
    page.focus(".pager a[href]")
    for key in ("Tab", "ArrowDown", "ArrowDown", "End", "Enter"):
        page.keyboard.press(key)
    assert get_fragment(page) == "#ops.validation%20mine::add/mine"
    assert get_texts(page, ".card h3")[0] == "New Failure on an invalid call: 0"
    page.keyboard.press("Escape")
    expect(page).to_have_url(page.url.partition("#")[0] + "#?")
    for key in ("Home", "Enter"):
        page.keyboard.press(key)
    assert get_texts(page, ".constraints code, .counts li") == ["x.dim() == 2", "7too slow"]
    set_fragment(page, "#?page=2")
    assert len(get_texts(page, ROW_NAMES)) == 3
    set_fragment(page, "#?q=add")  # which is also a part of `ops.padding`
    assert get_texts(page, ROW_NAMES) == ["mine::add"]

    page.set_viewport_size({"width": 360, "height": 640})
    cell_box = page.locator("td.invalid a").bounding_box()
    page_width = page.evaluate("document.documentElement.scrollWidth")
    page.set_viewport_size(DESKTOP_SIZE)
    assert min(cell_box["width"], cell_box["height"]) >= 32 and page_width <= 360


def test_marked_elements_and_the_source_line_are_drawn(page, open_report):
    elements = ComparedElement((0,), "1", "1", False), ComparedElement((1,), "2", "nan", True)
    marks = (
        MarkedTensor("result", "float32", (2,), (2,), elements=elements, wrong_count=1),
        MarkedTensor("x", "float32", (2,), (1,), stray=StrayAccess("read", (-1, 3), 2)),
    )
    source = SourceLocation("kernel.py", 12, "tl.load(x_ptr + offsets)")
    failure = make_failure(case=CASE, marks=marks, source=source)
    result = make_result("ops.layout", "failed", subject="mine::a", failures=[failure])
    open_report(make_report(result), "#mine::a")
    assert get_texts(page, ".elements .wrong") == ["nanexpected 2"]
    assert get_texts(page, ".storage :is(.wrong, .stray)") == ["2", "-1", "3"]
    assert get_texts(page, ".source :is(figcaption, code)") == ["kernel.py:12", source.text]


def test_text_from_targets_stays_text(page, open_report):
    text = f"<!--<script> a/b?c=%2F#d {UNSAFE_TEXT}"
    failure_fields = ("repro", "what", "input", "expected", "actual", "reason", "note", "cause")
    failure = make_failure(
        **dict.fromkeys(failure_fields, text),
        case=CASE,
        source=SourceLocation(text, 1, text),
        marks=(MarkedTensor(text, text, (), elements=(ComparedElement((), text, text, True),)),),
    )
    fields = dict.fromkeys(("target", "statement", "reason"), text)
    fields |= {"status": "failed", "failures": [failure], "discarded": {text: 1}}
    results = (
        make_result("ops.layout", subject=text, constraints={text: text}, **fields),
        make_result(text, **fields),
    )
    open_report(make_report(*results, version=text, warnings=[text]))
    for link, selector in [
        ("#targets th a", ".operators code"),
        (".operators th[scope=row] a", ".constraints code"),
        (".origin a:last-of-type", ".elements td"),
        ("#view\\:rules", ".rules code"),
        (".rules td a", ".reproducer"),
        ("#view\\:unchecked", ".omission p"),
        ("#view\\:failures", ".failure samp"),
        ("#view\\:notes", "#notes li"),
    ]:
        click_element(page, link)
        assert ESCAPED_TEXT in get_texts(page, selector)[0], selector
        assert get_texts(page, "img, #drawer script, [role=alert]") == []


def test_run_in_progress_is_not_shown_as_interrupted(page, open_report):
    report = replace(TARGETS_REPORT, interrupted=True, saved_at="2030-01-02 03:04:05 UTC")
    open_report(report, "#opset.idle/alpha")
    assert get_texts(page, "h1, .reason") == ["RUNNING", "it has not finished"]
    assert report.saved_at in get_texts(page, ".notice")[0]
    open_report(make_report(interrupted=True))
    assert get_texts(page, "h1") == ["STARTING OR INTERRUPTED"]
