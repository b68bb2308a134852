import os
import pty
import subprocess
import sys

import pytest

from opconform.runner.rule_registry import get_target_rules

PARSE_RULE = ("--rule", "schema.parse-agrees")
PARSE_REJECTS_WITH_ESCAPES = (
    "def parse(self, text):\n"
    "    if 'Dict' in text: raise RefusedError('no \\x1b[31m[bold]dicts\\0')\n"
    "    return super().parse(text)"
)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("run torhc", "did you mean torch?"),
        ("run nothing.py", "there is no file nothing.py"),
        ("run no.such:Module", "No module named"),
        ("run --rule schema.nope", "`opconform rules` lists them"),
        ("run --rule schema.* --rule nope.*", "no rule matches 'nope.*'"),
        ("run --rule schema.parse-agrees", "name another target"),
        ("run --baseline nothing.json", "make it with --update-baseline"),
        ("run --update-baseline", "add --baseline FILE"),
        ("run --update-baseline --baseline builtin", "a file of your own"),
        ("run --update-baseline --baseline a.json --json a.json", "would overwrite the baseline"),
        ("run --json .", "it is a directory"),
        ("run --cases 0", "--cases takes a whole number"),
        ("run --seed x", "or 'random'"),
        ("run --shard 0/2", "I/N"),
        ("run --shard 3/2", "I/N"),
        ("run --time nan", "seconds"),
        ("run --engine slow", "'fast' or 'hypothesis'"),
        ("run -o root=x", "takes none"),
        ("rules nope", "no rule matches"),
        ("replay nothing.json", "cannot read the report"),
    ],
)
def test_bad_usage_exits_2_with_one_line(cli, arguments, expected_message):
    outcome = cli(*arguments.split())
    assert outcome.exit_code == 2
    assert expected_message in outcome.stderr and outcome.stderr.count("\n") == 1


def test_missing_runtime_exits_2_with_its_install_command(python):
    without_torch = (
        "import sys; sys.modules['torch'] = None; from opconform.cli import main; main()"
    )
    outcome = python("-c", without_torch, "run", "torch")
    assert (outcome.exit_code, outcome.stderr) == (
        2,
        "opconform: torch is not installed here: run `pip install torch`\n",
    )
    assert "not installed: pip install torch" in python("-c", without_torch, "targets").stdout
    assert (
        python("-c", without_torch, "targets", "--installed").stdout
        == "reference numpy executorch onnx onnxruntime\n"
    )


def test_help_imports_no_large_library(python):
    imported = python("-X", "importtime", "-m", "opconform", "run", "--help").stderr
    assert not {"msgspec", "rich", "hypothesis", "torch"} & set(imported.split())


def test_rules_lists_the_matching_rules(cli):
    output = cli("rules").stdout
    assert all(rule in output for rule in ("schema.parse-agrees", "dispatch.fallbacks"))
    assert "dispatch." not in cli("rules", "schema.*").stdout


def test_the_report_keeps_the_public_contract(check, adapter):
    outcome = check(adapter(PARSE_REJECTS_WITH_ESCAPES), *PARSE_RULE, "--seed", 7)
    report, result = outcome.report, outcome.results["schema.parse-agrees"]
    assert (outcome.exit_code, report["format"], report["seed"]) == (1, 1, 7)
    assert report["targets"][0]["name"] == result["target"] == "mine"
    assert (result["subject"], result["status"], result["cases"]) == (None, "failed", 10_000)
    assert result["seconds"] > 0
    (failure,) = result["failures"]
    assert failure["kind"] == "wrong"
    assert failure["case"]["text"] in (
        "f(Dict(Tensor, Tensor) a) -> ()",
        "f() -> (Dict(Tensor, Tensor))",
    )
    assert failure["case"]["text"] in failure["message"]


def test_piped_output_is_plain_and_escapes_target_messages(check, adapter):
    outcome = check(adapter(PARSE_REJECTS_WITH_ESCAPES), *PARSE_RULE, "-v")
    assert r"refused (no \x1b[31m[bold]dicts\x00)" in outcome.stdout
    assert "\x1b" not in outcome.stdout and outcome.stderr == ""


def test_a_terminal_gets_live_progress_and_colour():
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "opconform", "run", "--rule", "schema.*", "--time", "1"]
    environment = {"TERM": "xterm", "HOME": os.environ["HOME"], "LANG": "C.UTF-8"}
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    output = b""
    with pytest.raises(OSError):
        while chunk := os.read(controller, 4096):
            output += chunk
        raise OSError
    assert process.wait() == 0
    assert " rules · ".encode() in output and b"\x1b[32mpassed" in output


def test_replay_fails_until_the_bug_is_fixed(check, cli, adapter, python):
    target = adapter(PARSE_REJECTS_WITH_ESCAPES)
    (failure,) = check(target, *PARSE_RULE).failures
    assert cli("replay", "report.json", target).exit_code == 1
    assert python("-c", failure["repro"]).exit_code == 1
    adapter("")
    outcome = cli("replay", "report.json", target)
    assert outcome.exit_code == 0 and "Mended on mine" in outcome.stdout
    assert python("-c", failure["repro"]).exit_code == 0


def test_replay_runs_no_file_that_the_command_line_does_not_name(check, cli, adapter, tmp_path):
    check(adapter(PARSE_REJECTS_WITH_ESCAPES), *PARSE_RULE)
    adapter("", preamble="open('ran', 'w')")
    outcome = cli("replay", "report.json")
    assert outcome.exit_code == 2 and "name the target" in outcome.stderr
    assert not (tmp_path / "ran").exists()


def test_an_adapter_runs_the_rules_that_its_methods_allow(check, tmp_path):
    (tmp_path / "echo.py").write_text("class Echo:\n    def reprint(self, text): return text\n")
    outcome = check("echo.py", "--cases", 300)
    passed = {rule for rule, result in outcome.results.items() if result["status"] == "passed"}
    assert (outcome.exit_code, len(outcome.results)) == (0, len(get_target_rules()))
    assert passed == {"schema.print-keeps-annotations", "schema.rubbish-is-survived"}


def test_target_without_a_supported_rule_exits_2(check, tmp_path):
    (tmp_path / "empty.py").write_text("class Empty: pass\n")
    outcome = check("reference", "empty.py", "--rule", "schema.parse-examples")
    assert outcome.exit_code == 2 and "no rule could run on empty.py" in outcome.stdout


def test_target_that_rejects_every_case_is_unexercised(check, adapter):
    outcome = check(adapter("def parse(self, text): raise RefusedError"), "--rule", "*parses-back")
    assert (outcome.exit_code, outcome.results["schema.print-parses-back"]["status"]) == (
        1,
        "unexercised",
    )


def test_options_reach_the_adapter(check, cli, adapter):
    target = adapter("def __init__(self, build): super().__init__(); self.version = build")
    outcome = check(target, "--rule", "*examples", "-o", "build=a=b")
    assert outcome.report["targets"][0]["version"] == "a=b"
    assert "missing a required argument: 'build'" in cli("run", target).stderr


def test_targets_load_from_modules_and_entry_points(cli, adapter, tmp_path):
    adapter("", name="plugin.py")
    assert cli("run", "plugin:Mine", "--rule", "*examples").exit_code == 0
    metadata_directory = tmp_path / "plugin-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[opconform.targets]\nmy-runtime = plugin:Mine\n"
    )
    assert "my-runtime" in cli("targets").stdout
    assert cli("run", "my-runtime", "--rule", "*examples").exit_code == 0


def test_ascii_output_escapes_other_characters(cli):
    outcome = cli("run", "--rule", "*examples", PYTHONIOENCODING="ascii")
    assert outcome.exit_code == 0 and r"\xb7 seed 0" in outcome.stdout


def test_a_schema_that_parses_but_cannot_be_printed_fails(check, adapter):
    outcome = check(
        adapter("def reprint(self, text): raise RefusedError"), "--rule", "*parses-back"
    )
    assert (outcome.exit_code, outcome.failures[0]["what"]) == (1, "not printed")


def test_lone_surrogate_from_a_target_is_escaped(check, cli, adapter):
    target = adapter("def reprint(self, text): return 'f(\\udc80'")
    outcome = check(target, "--rule", "*parses-back", "--cases", 20)
    assert outcome.exit_code == 1 and "f(\\udc80" in outcome.failures[0]["actual"]
    assert cli("replay", "report.json", target).exit_code == 1


def test_call_may_be_rejected_by_raising(check, adapter):
    target = adapter("def call(self, *_): raise RefusedError")
    assert check(target, "--rule", "*bad-call*", "--cases", 50).exit_code == 0
