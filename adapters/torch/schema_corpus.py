"""The schemas that PyTorch registers, listed in a new process and cached on disk."""

import importlib.util
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import msgspec

from opconform.adapters.native import get_cache_directory
from opconform.adapters.targets import BUILT_IN_TARGETS
from opconform.conformance.schema.examples import ParseExample
from opconform.fuzz.workers.fork_server import AdapterError
from opconform.reports.files import write_atomically

_RUNTIME_API_PATH = Path(__file__).with_name("runtime_api.py")
_LISTING_PROGRAM = """
import json, runpy, sys, torch
schemas = torch._C._jit_get_all_schemas()
get_fields = runpy.run_path(sys.argv[1])["get_schema_fields"]
examples = [{"text": str(schema), "fields": get_fields(schema)} for schema in schemas]
print("\\n" + json.dumps(examples))
"""


def get_corpus_unavailable_reason() -> str | None:
    torch_target = BUILT_IN_TARGETS["torch"]
    if torch_target.is_installed:
        return None
    return f"its corpus comes from PyTorch: `{torch_target.install_command}`"


def load_corpus() -> list[ParseExample]:
    """Return every registered schema with its parsed fields, shortest first."""
    cache_path = get_cache_directory() / f"torch-schemas-{_compute_cache_key()}.json"
    if not cache_path.exists():
        command = [sys.executable, "-P", "-c", _LISTING_PROGRAM, str(_RUNTIME_API_PATH)]
        process = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
        if process.returncode:
            cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise AdapterError(f"PyTorch's schemas could not be listed: {cause}")
        write_atomically(cache_path, process.stdout.splitlines()[-1])
    examples = msgspec.json.decode(cache_path.read_bytes(), type=list[ParseExample])
    return sorted(examples, key=lambda example: (len(example.text), example.text))


def _compute_cache_key() -> str:
    """Return a digest that changes when PyTorch is reinstalled or rebuilt, or the reader edited."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    files = [Path(spec.origin), *sorted(Path(spec.origin).parent.glob("lib/*torch*"))]
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return sha256(repr(stamps).encode() + _RUNTIME_API_PATH.read_bytes()).hexdigest()[:24]
