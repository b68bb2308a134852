"""xdist's remote workers, as execnet's socket servers on the loopback address."""

import json
import os
import re
import subprocess
import sys

import pytest
from runner_helpers import (
    PARSE_REJECTS_DICTS,
    list_live_processes,
    summarize_json_results,
    wait_until,
)

import opconform

RECORD_MACHINE = """
def record_machine():
    if 'MACHINE' in os.environ:
        open('on-' + os.environ['MACHINE'], 'w').close()
"""
RULES = ["schema.*agrees", "schema.inference-*", "schema.malformed-*", "schema.parse-examples"]


@pytest.fixture
def servers(tmp_path):
    command = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]
    processes = [
        subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, env=os.environ | {"MACHINE": machine}
        )
        for machine in ("0", "1")
    ]
    yield processes
    for server in processes:
        server.kill()
        server.communicate()
    wait_until(lambda: not list_live_processes(tmp_path))


def start_pytest(directory, servers):
    ports = [re.search(r"(\d+)\)", server.stdout.readline().decode())[1] for server in servers]
    command = [sys.executable, "-m", "pytest", "--pyargs", "opconform.conformance.schema"]
    command += ["-p", "no:cacheprovider", "--dist=load"]
    command += [f"--tx=socket=127.0.0.1:{port}//chdir={directory}" for port in ports]
    command += [f"--opconform-rule={rule}" for rule in RULES]
    command += ["--opconform-target=mine.py", "--opconform-cases=150", "--opconform-seed=7"]
    command += ["--opconform-timeout=99", "--opconform-json=report.json"]
    return subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def wait_for_report(process, directory):
    output = process.communicate(timeout=120)[0].decode()
    assert process.returncode != 0, output
    return json.loads((directory / "report.json").read_text())


def test_two_machines_give_the_results_of_one_process(tmp_path, adapter, servers):
    target = tmp_path / adapter(
        PARSE_REJECTS_DICTS + "\ndef __init__(self): super().__init__(); record_machine()",
        RECORD_MACHINE,
    )
    distributed_report = wait_for_report(start_pytest(tmp_path, servers), tmp_path)
    assert (tmp_path / "on-0").exists() and (tmp_path / "on-1").exists()
    opconform.run(str(target), rule=RULES, cases=150, seed=7, json=tmp_path / "local.json")
    assert summarize_json_results(distributed_report) == summarize_json_results(
        json.loads((tmp_path / "local.json").read_text())
    )


def test_a_lost_machine_makes_its_rule_an_error(tmp_path, adapter, servers):
    adapter("def infer(self, kernel): record_machine(); time.sleep(99)", RECORD_MACHINE)
    process = start_pytest(tmp_path, servers)
    wait_until(lambda: any(tmp_path.glob("on-*")))
    servers[int(next(tmp_path.glob("on-*")).name[-1])].kill()
    results = {result["rule"]: result for result in wait_for_report(process, tmp_path)["results"]}
    assert len(results) == 5
    lost_result = results["schema.inference-follows-annotations"]
    assert lost_result["status"] == "error" and "was lost" in lost_result["reason"]
