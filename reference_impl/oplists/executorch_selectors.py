"""The input formats from which ExecuTorch's `gen_oplist` builds a selected-operators YAML."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from .errors import ListError, quote_excerpt
from .executorch_dtypes import Dtype
from .executorch_operators import (
    DEFAULT_KEY,
    ExecuTorchOperators,
    format_dtype_key,
    parse_kernel_keys,
)
from .executorch_switches import get_dtype_switches, get_metadata_name
from .model import MAX_ENTRIES, TOO_MANY_ENTRIES, CallRequirement, ListEntry
from .name_list import NameList
from .selected_operators import SelectedOperator, SelectedOperators

_SEMICOLON_NOTE = (
    "Only CMake splits this list at `;`: gen_oplist's --root_ops takes it for one operator. "
    "Both accept commas."
)
_INVALID_NAME_CHARACTER = re.compile(r"""[\s;"']""")
_JSON_KEY = re.compile(r'"([^"]*)"\s*:')
# `--ops_dict` takes any other dtype only as a kernel key.
_NAMED_DTYPES = {
    dtype.name: dtype
    for dtype in Dtype
    if dtype.name not in ("Half", "BFloat16") and not dtype.name.startswith("Complex")
}


@dataclass(frozen=True)
class OpsDict(ExecuTorchOperators):
    """`--ops_dict`: a JSON object that gives each operator's dtypes or kernel keys."""

    def format_minimal_list(self, calls: Collection[CallRequirement]) -> str:
        dtypes: dict[str, set[int]] = {call.name: set() for call in calls}
        for call in calls if self.selects_dtypes else ():
            for switch in get_dtype_switches(call):
                dtypes.setdefault(get_metadata_name(switch.name), set()).add(switch.dtype)
        dtype_names = {dtype.value: name for name, dtype in _NAMED_DTYPES.items()}
        document = {
            name: [
                dtype_names.get(dtype) or format_dtype_key(dtype)
                for dtype in sorted(required_dtypes)
            ]
            for name, required_dtypes in dtypes.items()
        }
        return json.dumps(document, sort_keys=True) + "\n"


def parse_root_ops(text: str) -> NameList:
    """Parse a `--root_ops` value, which is split at commas or, if it has none, at spaces.

    CMake replaces each `;` with a space.
    """
    text = text.removeprefix("\ufeff")
    is_cmake_list = "," not in text and ";" in text
    words = text.split(",") if "," in text else re.split("[ ;]", text)
    entries: dict[str, ListEntry] = {}
    line = 1
    for word in words:
        name = word.strip()
        name_line = line + word[: word.find(name)].count("\n")
        line += word.count("\n")
        if _INVALID_NAME_CHARACTER.search(name) or not name.isprintable():
            message = f"ExecuTorch would take {quote_excerpt(name)} for one name"
            raise ListError(f"{message}: write a comma between names, and no quotes", name_line)
        if name:
            entries.setdefault(name, ListEntry(name, name, name_line))
        if len(entries) > MAX_ENTRIES:
            raise ListError(TOO_MANY_ENTRIES, name_line)
    return NameList(entries, [_SEMICOLON_NOTE] if is_cmake_list else [], separator=",")


def parse_ops_dict(text: str) -> OpsDict:
    text = text.removeprefix("\ufeff")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        message = error.msg if isinstance(error, json.JSONDecodeError) else "a value is too large"
        raise ListError(f"not JSON: {message}", getattr(error, "lineno", 1)) from None
    if len(document) > MAX_ENTRIES:
        raise ListError(TOO_MANY_ENTRIES, 1)
    lines = {
        name: line_number
        for line_number, line in enumerate(text.split("\n"), 1)
        for name in _JSON_KEY.findall(line)
    }
    operators = {name: SelectedOperator(lines.get(name, 1), False) for name in document}
    kernel_keys = {
        name: [(key, entry.line) for key in _convert_to_keys(name, document[name], entry.line)]
        for name, entry in operators.items()
    }
    selected = SelectedOperators(operators, kernel_keys=kernel_keys)
    return OpsDict(selected, parse_kernel_keys(selected))


def _convert_to_keys(name: str, values: object, line: int) -> list[str]:
    if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
        raise ListError(
            f'{quote_excerpt(name)} must have a list of dtypes, such as ["Float"]', line
        )
    keys = []
    for value in values:
        if value in _NAMED_DTYPES:
            keys.append(format_dtype_key(_NAMED_DTYPES[value]))
        elif value.lstrip().startswith("v1"):
            keys.append(value.lstrip())
        else:
            message = (
                f"gen_oplist has no dtype {quote_excerpt(value)}: write a key like v1/5; or one of"
            )
            raise ListError(f"{message} {', '.join(_NAMED_DTYPES)}", line)
    return sorted(keys) or [DEFAULT_KEY]
