"""Detection of an operator list's format, and of a mismatch with the models' runtime."""

import re
from typing import Any

import yaml

from .errors import ListError
from .executorch_kernels import parse_kernel_yaml
from .executorch_operators import ExecuTorchOperators, parse_executorch_operators
from .executorch_selectors import parse_ops_dict, parse_root_ops
from .model import OperatorList, Runtime
from .name_list import parse_name_list
from .reduced_config import ReducedConfig, parse_reduced_config
from .selected_operators import SelectedOperators, parse_selected_operators
from .yaml_nodes import compose_yaml

_FIRST_STATEMENT = re.compile(r"^[^\S\n]*+([^#\s].*)", re.MULTILINE)
_YAML_START = re.compile(r"""[-%\[{]|["']?\w+["']?\s*:(?!:)""")
_NAME_LIST_START = re.compile(r"[^!{]*?::")
_OPS_DICT = re.compile(r'\s*\{\s*"[^"]*::')
_KERNEL_ENTRY = re.compile(r"-\s+(op|func):\s")
_REDUCED_CONFIG = re.compile(r"!|[^;]*;\s*\d")


def parse_operator_list(text: str, runtime: Runtime) -> OperatorList[Any]:
    """Parse `text` as `runtime` would. Raise `ListError` if it is for another runtime."""
    body = text.removeprefix("\ufeff")
    match = _FIRST_STATEMENT.search(body)
    statement, line = (match[1], body.count("\n", 0, match.start()) + 1) if match else ("", 1)
    is_yaml = _YAML_START.match(statement)
    is_name_list = not is_yaml and _NAME_LIST_START.match(statement)

    def make_mismatch_error(list_runtime: str) -> ListError:
        return ListError(
            f"this is a list for {list_runtime}, and the models are for {runtime}", line
        )

    if runtime is Runtime.ONNXRUNTIME:
        if is_name_list or (is_yaml and "operators" in text) or statement.startswith("- "):
            raise make_mismatch_error("PyTorch or ExecuTorch")
        return parse_reduced_config(text)
    if is_name_list:
        return parse_root_ops(text) if runtime is Runtime.EXECUTORCH else parse_name_list(text)
    if not is_yaml and _REDUCED_CONFIG.match(statement):
        raise make_mismatch_error(Runtime.ONNXRUNTIME)
    if runtime is Runtime.EXECUTORCH:
        return _parse_executorch_document(text)
    if _OPS_DICT.match(body) or _KERNEL_ENTRY.match(statement):
        raise make_mismatch_error(Runtime.EXECUTORCH)
    if (selected := parse_selected_operators(text)).kernel_keys:
        raise make_mismatch_error(f"{Runtime.EXECUTORCH} (it has et_kernel_metadata)")
    return selected


def _parse_executorch_document(text: str) -> OperatorList[Any]:
    if _OPS_DICT.match(text.removeprefix("\ufeff")):
        return parse_ops_dict(text)
    root = compose_yaml(text)
    if isinstance(root, yaml.SequenceNode) and not any(
        isinstance(node, yaml.ScalarNode) for node in root.value
    ):
        return parse_kernel_yaml(root)
    return parse_executorch_operators(text)


def make_empty_list(runtime: Runtime) -> OperatorList[Any]:
    """Return a list with no entries, in the default format of `runtime`."""
    if runtime is Runtime.ONNXRUNTIME:
        return ReducedConfig()
    selected = SelectedOperators({})
    return selected if runtime is Runtime.PYTORCH else ExecuTorchOperators(selected, {})
