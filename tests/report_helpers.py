"""Factories and sample data for tests of reports."""

from opconform.reports.model import Failure, Report, Result, TargetInfo

FORMATS = ("json", "junit", "html", "markdown")
MARKUP = "</script><img src=x> \"q\" 'q' ```` a|b *c* _d_ [e](f) &amp; ]]> {{ 7*7 }}"
UNSAFE_TEXT = f"{MARKUP} \x1b[31m \0 \udcff \u202e \ufffe"
ESCAPED_TEXT = rf"{MARKUP} \x1b[31m \x00 \udcff \u202e \ufffe"


def make_failure(**fields):
    texts = dict.fromkeys(("message", "repro", "what", "input", "expected", "actual"), "x")
    return Failure(**{"kind": "wrong", "case": {}, "features": ["f"]} | texts | fields)


def make_result(rule="a.rule", status="passed", target="mine", **fields):
    return Result(target=target, rule=rule, status=status, **fields)


def make_report(*results, version="1", **fields):
    names = dict.fromkeys(result.target for result in results)
    targets = [TargetInfo(name, version, name) for name in names]
    return Report(**{"seed": 0, "targets": targets, "results": list(results)} | fields)


REPORT_WITH_EVERY_STATUS = make_report(
    make_result("a.passes", cases=1234, reached={"accepted": 1200}),
    make_result(
        "a.fails", "failed", statement="It holds.", failures=[make_failure(repro="print(1)")]
    ),
    make_result("a.known", "known", failures=[make_failure(known=True, reason="a triaged reason")]),
    make_result("b.unsupported", "unsupported", reason="no compiler"),
    make_result("b.lost", "unsupported", lost=True),
    make_result("b.unexercised", "unexercised"),
    make_result("b.error", "error", reason="TypeError"),
)
