"""Inputs that exceed each limit, inputs that fuzzing found, and a short fuzzing run."""

import json

import pytest
from bad_input.limits import limit_resources
from bad_input.readers import (
    EXPECTED_ERRORS,
    MODELS,
    READERS,
    build_onnx_model,
    build_ort_model,
    build_pt2_archive,
)
from paths import ROOT

from opconform import UsageError
from opconform.reports.baseline import read_baseline
from opconform.reports.files import read_report

REPORT = (ROOT / "tests/stored/report-1.json").read_bytes()
DEEP_JSON = b"[" * 100_000 + b"]" * 100_000
TABLE_HEADER = b"[tool.opconform]\n"
OPSETS = ",".join(map(str, range(90_000))).encode()


def build_report(**fields):
    report = json.loads(REPORT)
    report["results"][0] |= fields
    return json.dumps(report).encode()


REJECTED_INPUTS = [
    ("schema", lambda: b"f(" + b"int a, " * 20_000, "longer than 100,000"),
    ("schema", lambda: b"f(" + b"(" * 50_000, "nested more than 64"),
    ("config", lambda: b"x" * 2**22 + b";" + OPSETS + b";Add", "longer than 256"),
    ("config", lambda: b'x;1;Add{"inputs": ' + DEEP_JSON + b"}", "are not JSON"),
    ("names", lambda: b"a::b;" * 2**21, "at most 8 MB"),
    ("pytorch-yaml", lambda: b"operators: " + b"[" * 21, "more than 20 deep"),
    ("pytorch-yaml", lambda: b"- &a " + b"x" * 2**22 + b"\n- *a" * 200_000, "counting aliases"),
    ("report", lambda: DEEP_JSON, "more than 200 deep"),
    ("report", lambda: build_report(mended=json.loads("[" * 300 + "]" * 300)), "200 deep"),
    ("report", lambda: b"[" + b"[]," * 10_000_000, "over 20,000,000 values"),
    ("report", lambda: build_report(reason="\ud800"), r"\\ud800 is half of a surrogate pair"),
    ("report", lambda: build_report(seconds=1e308), "seconds"),
    ("report", lambda: build_report(cases=-1), "cases"),
    ("baseline", lambda: DEEP_JSON, "more than 200 deep"),
    ("settings", lambda: b"#" * 2**21, "at most 1 MB"),
    ("settings", lambda: b"a." * 200_000 + b"a = 1", "more than 32 parts"),
    ("settings", lambda: b"x = {" + b'"a".' * 200_000 + b"a = 1}", "more than 32 parts"),
    ("settings", lambda: b"a = " + DEEP_JSON, "nested too deeply"),
    ("settings", lambda: TABLE_HEADER + b'json = "%b"' % (b"x" * 300), "cannot write"),
    ("settings", lambda: TABLE_HEADER + b'json = "\\u0000"', "takes a file name"),
    ("settings", lambda: TABLE_HEADER + b'baseline = "%b"' % (b"x" * 300), "there is no baseline"),
    ("settings", lambda: TABLE_HEADER + b'targets = "%b.py"' % (b"x" * 300), "there is no file"),
    ("request", lambda: b'{"method": "' + b"x" * 2**24, "over 16 MB"),
    ("request", lambda: b'{"arguments": ' + DEEP_JSON + b"}", "more than 200 deep"),
    ("request", lambda: rb'{"method": "\ud83d\ude00\ud83d"}', r"\\ud83d is half of"),
    ("reply", lambda: b'parse {"id": 1, "answer": ' + DEEP_JSON + b"}", "more than 200 deep"),
    ("reply", lambda: rb'reprint {"id": 1, "answer": "\\ud800 \udc00"}', r"\\udc00 is half of"),
    ("reply", lambda: rb'reprint {"id": 1, "refused": "\ud800"}', r"\\ud800 is half of"),
    ("pt2", lambda: build_pt2_archive(DEEP_JSON), "more than 200 deep"),
    (
        "pte",
        lambda: (MODELS / "perceptron.pte").read_bytes().replace(b"::relu", b"::re u"),
        "it calls 'aten::re u.out'",
    ),
    ("onnx", lambda: build_onnx_model().replace(b"alpha", b"alph\xff"), "not UTF-8"),
    ("ort", lambda: build_ort_model()[:-8], "truncated or corrupt"),
    ("ort", lambda: build_ort_model().replace(b"Add\0", b"A;d\0"), "it uses ':A;d:14'"),
    ("ort", lambda: build_ort_model().replace(b"Add\0", b"Adx\0"), "14;Adx, which ONNX Runtime"),
    ("ort", lambda: build_ort_model()[:-4] + b"4\0\0\0", "has ORT format 4"),
    ("kernel-yaml", lambda: b"- op: add.", "1: `op:` takes a name"),
    ("kernel-yaml", lambda: b"- func: a::b.out(Tensor", "1: `func:` takes a schema"),
    ("kernel-yaml", lambda: b"- op: a\n  kernels:\n  - arg_meta: nu", "3: expected `kernel_name:`"),
]


@pytest.mark.parametrize(("reader", "build_input", "message"), REJECTED_INPUTS)
def test_rejection_names_the_cause_within_resource_limits(
    tmp_path, monkeypatch, reader, build_input, message
):
    monkeypatch.chdir(tmp_path)
    data = build_input()
    with limit_resources(), pytest.raises(EXPECTED_ERRORS, match=message):
        READERS[reader].read(data)


@pytest.mark.parametrize("read", [read_report, read_baseline])
def test_oversized_file_is_rejected_without_being_read(tmp_path, read):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**28 + 1)
    with limit_resources(megabytes=100), pytest.raises(UsageError, match="at most 256 MB"):
        read(tmp_path / "huge")


def test_brackets_in_a_string_do_not_count_as_nesting(tmp_path):
    reason = '\\"[{' * 500 + "\\"
    (tmp_path / "report.json").write_bytes(build_report(reason=reason, statement="[" * 500))
    assert read_report(tmp_path / "report.json").results[0].reason == reason


def test_stored_case_that_no_generator_produces_is_an_error(check, tmp_path, adapter):
    case = {"method": "extract_scalar", "arguments": [{"value": 1}, "no-such-dtype"]}
    entry = {"reason": "", "kind": "wrong", "what": "x", "features": ["f"], "case": case}
    rules = {"tensor.extract-scalar": [entry]}
    baseline = {"format": 1, "baselines": {"mine": {"version": "", "rules": rules}}}
    (tmp_path / "known.json").write_text(json.dumps(baseline))
    outcome = check(adapter(""), "--rule", "tensor.extract-scalar", "--baseline", "known.json")
    assert outcome.exit_code == 2 and "does not fit this rule" in outcome.stdout


def test_short_fuzzing_run_finds_no_failure(python):
    outcome = python(ROOT / "benchmarks/parsers.py", "--inputs", 25)
    assert outcome.exit_code == 0, outcome.stdout + outcome.stderr
    assert [line.split()[0] for line in outcome.stdout.splitlines()] == list(READERS)
