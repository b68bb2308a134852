"""Runs many scripts in forked processes, so that they share one slow import."""

import json
import os
import subprocess
import sys

DRIVER_SOURCE = """
import gc, json, os, sys, traceback
gc.disable()
exec(sys.argv[1])
gc.freeze()
gc.enable()
statuses = []
for script in json.load(sys.stdin):
    if not os.fork():
        sys.orig_argv = [sys.executable, "-c", script]
        status = 0
        try:
            exec(script, {"__name__": "__main__"})
        except SystemExit as error:
            status = int(bool(error.code))
        except BaseException:
            traceback.print_exc()
            status = 1
        sys.stderr.flush()
        os._exit(status)  # finalizing an interpreter that has imported PyTorch takes a second
    statuses.append(os.wait()[1])
open("statuses", "w").write(json.dumps(statuses))
"""


def run_in_forks(scripts, directory, imports, **environment):
    """Import `imports` once, and run each of `scripts` in a fork, in `directory`.

    Return the wait status of each script, and their combined stderr.
    """
    process = subprocess.run(
        [sys.executable, "-c", DRIVER_SOURCE, f"import {imports}"],
        input=json.dumps(scripts),
        cwd=directory,
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    return json.loads((directory / "statuses").read_text()), process.stderr
