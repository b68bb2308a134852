import json
import shlex
import subprocess
import sys

import jsonschema
import pytest
from msgspec import to_builtins
from paths import ROOT
from soak import soak_only

import opconform
from opconform.fuzz.cases import IndexedCases
from opconform.runner.rule_registry import get_target_rules

SERVE = f"exec:{shlex.quote(sys.executable)} -m opconform serve"
SCHEMA = json.loads((ROOT / "docs/schemas/wire.json").read_text())
REFERENCE_CLASS = "opconform.adapters.reference:ReferenceTarget"
SERVER_SOURCE = """
import json, os, signal, sys, time
for line in sys.stdin:
    request = json.loads(line)
    reply = {{"id": request["id"]}}
    if request["method"] == "hello":
        reply["answer"] = {{"protocol": 1, "name": "peer", "methods": ["contains"]}} | {hello}
    else:
        allowlist, item = request["arguments"]
        reply["answer"] = item in allowlist.split(";")
        if "b::f" in allowlist:
            {fault}
    print(json.dumps(reply), flush=True)
"""


PIPELINING = {"methods": ["contains", "pipelining"]}


@pytest.fixture
def check_server(check, tmp_path):
    def run_rule(fault="pass", hello=None, *options):
        (tmp_path / "peer.py").write_text(SERVER_SOURCE.format(fault=fault, hello=hello or {}))
        target = f"exec:{shlex.quote(sys.executable)} -S peer.py"
        return check(target, "--rule", "allowlist.contains", "--cases", 60, *options)

    return run_rule


def summarize_rule_results(report):
    return [
        (
            result.rule,
            result.status,
            result.cases,
            result.reached,
            [failure.input for failure in result.failures],
        )
        for result in report.results
    ]


def test_served_reference_gives_the_results_of_the_reference():
    """One rule for each kind of method. `benchmarks/wire.py` compares every rule."""
    rules = [
        "schema.parse-agrees",
        "schema.inference-*",
        "schema.match-agrees",
        "dispatch.lifecycle-agrees",
        "dispatch.legacy-*",
        "dispatch.values-*",
        "*list-lookup*",
        "tensor.extract-scalar",
        "tensor.resize",
        "tensor.assert-same-shape",
        "tensor.has-type",
        "opset.layering-agrees",
        "opset.no-kernel-is-*",
        "opset.device-*",
        "allowlist.require-*",
    ]
    served, local = (
        opconform.run(target, rule=rules, cases=100, jobs=1)
        for target in (f"{SERVE} reference", REFERENCE_CLASS)
    )
    assert summarize_rule_results(served) == summarize_rule_results(local) and served.exit_code == 0


@soak_only
def test_served_pytorch_fails_as_pytorch_does():
    rules = ["tensor.take-tensors", "dispatch.legacy-warns", "opset.imports-agree"]
    served, local = (
        opconform.run(target, rule=rules, cases=600, jobs=1, baseline="builtin")
        for target in (f"{SERVE} torch", "torch")
    )
    assert summarize_rule_results(served) == summarize_rule_results(local)
    assert [result.status for result in served.results] == ["passed", "known", "unsupported"]


@pytest.mark.parametrize(
    ("fault", "kind", "expected_message"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "crash", "Segmentation fault"),
        ("sys.exit('out of handles')", "crash", "status 1 after printing 'out of handles'"),
        ("time.sleep(60)", "hang", "none in"),
        ("reply = {'id': request['id'], 'crashed': 'bad_alloc'}", "crash", "bad_alloc"),
        ("reply['answer'] = not reply['answer']", "wrong", ""),
    ],
)
def test_crash_hang_and_wrong_answer_are_shrunk_failures(
    check_server, fault, kind, expected_message
):
    outcome = check_server(fault, None, "--timeout", 0.05, "--cases", 14)
    assert outcome.exit_code == 1 and {failure["kind"] for failure in outcome.failures} == {kind}
    assert all(
        expected_message in failure["actual"] and failure["case"]["subject"] == "b::f"
        for failure in outcome.failures
    )


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [
        ("print('debug', flush=True)", "breaks the protocol"),
        ("os.write(1, b'\\xff\\x1b[2J\\n')", "breaks the protocol"),
        ("print(json.dumps(reply))", "the id should be"),
        ("reply['answer'] = 'yes'", "Expected `bool`, got `str`"),
        ("reply['refused'] = ''", "exactly one of"),
        ("reply = {'id': request['id'], 'error': 'my own bug'}", "my own bug"),
        ("[os.write(1, b'x' * 65536) for _ in iter(int, 1)]", "with no line end"),
        ("os.close(1); time.sleep(60)", "closed its output"),
    ],
)
def test_protocol_violation_is_an_error_and_not_a_failure(check_server, fault, expected_message):
    outcome = check_server(fault)
    (result,) = outcome.results.values()
    assert (outcome.exit_code, result["status"], result["failures"]) == (2, "error", [])
    assert expected_message in result["reason"] and "\x1b" not in outcome.stdout


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("os._exit(3)", "crash"), ("time.sleep(60)", "hang"), ("reply['answer'] ^= True", "wrong")],
)
def test_pipelined_failure_is_attributed_to_its_own_case(check_server, fault, kind):
    """The fault needs a rare case, which comes in the middle of a long pipeline."""
    rule = get_target_rules()["allowlist.contains"]
    cases = IndexedCases(rule.cases, 0, rule.id).get_cases(range(900))
    arguments = [[*rule.build_check(case, None).arguments] for case in cases]
    trigger = next(pair for pair in arguments[777:] if arguments.index(pair) >= 777)
    body = f"pass\n        if request['arguments'] == {trigger!r}: {fault}"
    outcome = check_server(body, PIPELINING, "--cases", 900, "--timeout", 0.05)
    (failure,) = outcome.failures
    assert (failure["kind"], failure["case"]) == (
        kind,
        to_builtins(cases[arguments.index(trigger)]),
    )
    assert "intermittent" not in outcome.stdout


@pytest.mark.parametrize("methods", [["contains"], ["contains", "pipelining"]])
def test_requests_are_pipelined_only_if_the_server_allows_it(check, tmp_path, methods):
    (tmp_path / "peer.py").write_text(
        "import json, os\n"
        "while lines := os.read(0, 2**16).splitlines():\n"
        "    print(len(lines), file=open('counts', 'a'))\n"
        "    for request in map(json.loads, lines):\n"
        f"        answer = {{'protocol': 1, 'name': 'peer', 'methods': {methods}}}\n"
        "        if request['method'] == 'contains':\n"
        "            answer = request['arguments'][1] in request['arguments'][0].split(';')\n"
        "        print(json.dumps({'id': request['id'], 'answer': answer}), flush=True)\n"
    )
    check(f"exec:{shlex.quote(sys.executable)} -S peer.py", "--rule=*.contains", "--cases=60")
    max_count = max(map(int, (tmp_path / "counts").read_text().split()))
    assert (max_count > 1) == ("pipelining" in methods)


def test_served_adapter_is_imported_once_and_starts_each_rule_in_a_new_state(check, adapter):
    name = adapter(
        "def contains(self, *arguments):\n"
        "    STATE.append(1)\n"
        "    return super().contains(*arguments)\n"
        "def contains_schema(self, *arguments):\n"
        "    return bool(STATE) ^ super().contains_schema(*arguments)",
        "STATE = []\nprint(file=open('imports', 'a'))",
    )
    outcome = check(f"{SERVE} {name}", "--rule=allowlist.contains*", "--cases=30", "-j1")
    assert (outcome.exit_code, len(outcome.results)) == (0, 2)
    # One server gives the handshake, and one runs both rules.
    assert (outcome.directory / "imports").read_text() == "\n\n"


def test_server_that_hangs_in_restart_is_replaced(check, tmp_path):
    source = SERVER_SOURCE.format(fault="pass", hello={"methods": ["contains", "restart"]})
    hang = "    elif request['method'] == 'restart':\n        time.sleep(600)\n    else:"
    (tmp_path / "peer.py").write_text(source.replace("    else:", hang))
    target = f"exec:{shlex.quote(sys.executable)} -S peer.py"
    outcome = check(target, "--rule=*.contains", "--cases=20", "--timeout=0.1")
    assert outcome.exit_code == 0


def test_pipelined_programs_give_the_failures_of_a_local_run(adapter, tmp_path):
    """Without `reset`, and with a registration that is rejected and must not be released."""
    path = tmp_path / adapter(
        "reset = None\n"
        "def register(self, operator, key, kernel):\n"
        "    if key == 'Meta':\n"
        "        raise RefusedError('no')\n"
        "    return super().register(operator, key, kernel)"
    )
    served, local = (
        opconform.run(target, rule="dispatch.lifecycle-agrees", cases=300, jobs=1)
        for target in (f"{SERVE} {path}", str(path))
    )
    assert summarize_rule_results(served) == summarize_rule_results(local) and served.exit_code == 1


def test_startup_error_of_a_server_is_quoted(cli):
    outcome = cli("run", f"exec:{sys.executable} nowhere.py")
    assert outcome.exit_code == 2 and "No such file" in outcome.stderr


@pytest.mark.parametrize(
    ("hello", "expected_message"),
    [
        ({"protocol": 2, "novelty": 1}, "it speaks protocol 2"),
        ({"methods": ["contians"]}, "did you mean contains?"),
        ({"dialects": {"tensor_dialect": {"size_bit": 32}}}, "unknown field `size_bit`"),
    ],
)
def test_invalid_hello_exits_2(check_server, hello, expected_message):
    outcome = check_server("pass", hello)
    assert outcome.exit_code == 2 and expected_message in outcome.stderr


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("", "give a command"),
        ("nothing-here", "cannot start"),
        ("'a", "cannot be split"),
        ("true", "before it answered"),
    ],
)
def test_a_bad_command_exits_2(cli, command, expected_message):
    outcome = cli("run", f"exec:{command}")
    assert outcome.exit_code == 2 and expected_message in outcome.stderr


def test_command_runs_without_a_shell_and_never_from_a_report(cli, check_server, tmp_path):
    assert cli("run", "exec:true; touch made $(touch made)").exit_code == 2
    assert not (tmp_path / "made").exists()
    assert check_server("reply['answer'] = not reply['answer']").exit_code == 1
    assert "name the target" in cli("replay", "report.json").stderr


def test_the_published_schema_is_current(cli):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    assert json.loads(cli("serve", "--schema").stdout) == SCHEMA


def validate_against_schema(name, value):
    jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": SCHEMA["$defs"]}).validate(
        value
    )


def test_exported_cases_match_the_schema_and_the_served_reference(cli, tmp_path):
    """The test acts as a device's runner, and uses only the documented format."""
    assert cli("export", "cases.jsonl", "--cases", 12).exit_code == 0
    header, *cases = map(json.loads, (tmp_path / "cases.jsonl").read_text().splitlines())
    cases = [case for case in cases if case["case"] < 12]
    calls = [call for case in cases for call in case["calls"]]
    requests = [{key: call[key] for key in ("id", "method", "arguments")} for call in calls]
    served = subprocess.run(
        [sys.executable, "-m", "opconform", "serve", "reference"],
        input="".join(f"{json.dumps(request)}\n" for request in requests),
        capture_output=True,
        text=True,
    )
    replies = [*map(json.loads, served.stdout.splitlines())]
    for call, request, reply in zip(calls, requests, replies, strict=True):
        validate_against_schema(f"{call['method']}.request", request)
        if "answer" in reply:
            validate_against_schema(f"{call['method']}.answer", reply["answer"])
        outcome = {
            key: reply[key] if key == "answer" else ""
            for key in reply.keys() - {"id", "deprecated"}
        }
        assert "error" not in reply
        assert call["allowed"] is None or outcome in call["allowed"] or call["method"] == "view", (
            call
        )
    assert {rule.partition(".")[0] for rule in header["rules"]} == {
        "schema",
        "dispatch",
        "tensor",
        "opset",
        "allowlist",
    }
    assert {case["rule"] for case in cases} == set(header["rules"])


def test_export_follows_a_dialect_and_keeps_what_json_would_lose(cli):
    def export_text(*options):
        return cli("export", "-", "--cases", 2000, *options).stdout

    rule = "--rule", "tensor.has-dim"
    assert (
        export_text(*rule)
        == export_text(*rule)
        != export_text(*rule, "--dialect", "scalar_has_dim=false")
    )
    extracted = export_text("--rule", "tensor.extract-scalar")
    assert all(value in extracted for value in ('"nan"', '"-inf"', "18446744073709551615"))
    assert "did you mean size_bits?" in cli("export", "-", "--dialect", "size_bit=32").stderr
    assert cli("export", "-", "--rule", "schema.print-parses-back").exit_code == 2
