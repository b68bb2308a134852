"""ExecuTorch's kernel YAML, such as `functions.yaml`: a sequence of `op:` and `func:` entries.

A file in which no entry has `kernels` only selects operators. Any other defines a kernel library.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import yaml
from yaml.representer import SafeRepresenter

from .errors import ListError, quote_excerpt
from .executorch_dtypes import Dtype, format_dtype_name
from .model import CallRequirement, ListEntry, TensorArgument
from .name_list import NameList
from .yaml_nodes import get_line, read_mapping, read_sequence, read_string

_OPERATOR_NAME = r"((?:\w+::)?\w+(?:\.\w+)?)"
_ENTRY_PATTERNS = {
    "op": (re.compile(_OPERATOR_NAME), "a name such as add.out"),
    "func": (
        re.compile(rf"{_OPERATOR_NAME}\s*\(.*->\s*\S.*", re.DOTALL),
        "a schema such as my::f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)",
    ),
}
_ALIAS_DTYPES = ("Byte", "Char", "Short", "Int", "Long", "Float", "Double", "Bool")
_SEQUENCE_TAG = "tag:yaml.org,2002:seq"
_MAPPING_TAG = "tag:yaml.org,2002:map"
_Fields = Mapping[str, tuple[int, yaml.Node]]


class TensorPattern(NamedTuple):
    """One item of `arg_meta`. The tensors with one `type_alias` have the same dtype."""

    type_alias: str
    dtypes: frozenset[int]
    dim_order: tuple[int, ...]


KernelKey = Sequence[TensorPattern] | None
"""The tensors that a kernel is registered for. None is the fallback, which takes every call."""


@dataclass(frozen=True, kw_only=True)
class KernelYaml(NameList):
    nodes: Mapping[str, yaml.Node]
    kernel_keys: Mapping[str, Sequence[KernelKey]] | None
    """By operator, the key of each of its kernels. None if the file only selects operators."""

    def explain_gap(self, call: CallRequirement, check_types: bool) -> str | None:
        if call.name not in self.names or self.kernel_keys is None:
            return super().explain_gap(call, check_types)
        keys, line = self.kernel_keys[call.name], self.names[call.name].line
        if not keys:
            return f"its entry at line {line} has no `kernels`, so the library registers none"
        # The runtime's key has every argument that is a tensor, and then the return value.
        tensors = [item for item in call.arguments if isinstance(item, TensorArgument)]
        if not check_types or any(key is None or _matches_key(key, tensors) for key in keys):
            return None
        if any(len(tensor.dim_order) == 1 for tensor in tensors):
            return (
                f"its entry at line {line} has no fallback kernel, and the generator's keys "
                "match no tensor of rank 1"
            )
        listing = ", ".join(
            f"{format_dtype_name(tensor.dtype)} {list(tensor.dim_order)}" for tensor in tensors
        )
        return (
            f"no `arg_meta` of its entry at line {line} matches the dtypes and dim orders of its "
            f"{len(tensors)} tensors, which include the return value: {listing}"
        )

    def format_minimal_list(self, calls: Collection[CallRequirement]) -> str:
        """Return the entries for `calls`. Existing entries keep their schemas and kernels."""
        incomplete_names = {call.name for call in calls if self.explain_gap(call, True)}
        nodes = [
            self._build_entry(name) if name in incomplete_names else self.nodes[name]
            for name in sorted({call.name for call in calls})
        ]
        return str(yaml.serialize(yaml.SequenceNode(_SEQUENCE_TAG, nodes)))

    def _build_entry(self, name: str) -> yaml.Node:
        """Return an entry for `name` that, in a kernel library, declares a fallback kernel."""
        represent = SafeRepresenter(sort_keys=False).represent_data
        entry = self.nodes.get(name) or represent({"op": name.removeprefix("aten::")})
        if self.kernel_keys is None:
            return entry
        fields = {key: value for key, (_, value) in read_mapping(entry, "an entry").items()}
        kernels = fields["kernels"].value if self.kernel_keys.get(name) else []
        function_name = name.replace("aten::", "torch::executor::").replace(".", "_")
        fallback = represent({"arg_meta": None, "kernel_name": function_name})
        fields["kernels"] = yaml.SequenceNode(_SEQUENCE_TAG, [*kernels, fallback])
        return yaml.MappingNode(_MAPPING_TAG, [(represent(key), fields[key]) for key in fields])


def parse_kernel_yaml(root: yaml.SequenceNode) -> KernelYaml:
    nodes, kernel_keys = {}, {}
    for node in root.value:
        fields = read_mapping(node, "an entry")
        name = _read_operator_name(fields, get_line(node))
        nodes[name], kernel_keys[name] = node, _read_kernel_keys(fields)
    entries = {name: ListEntry(name, name, get_line(node)) for name, node in nodes.items()}
    is_library = any(kernel_keys.values())
    return KernelYaml(entries, nodes=nodes, kernel_keys=kernel_keys if is_library else None)


def _matches_key(key: Sequence[TensorPattern], tensors: Sequence[TensorArgument]) -> bool:
    bound_dtypes: dict[str, int] = {}
    return len(key) == len(tensors) and all(
        tensor.dim_order == pattern.dim_order
        and len(pattern.dim_order) != 1  # the generator writes `0,` where the runtime has `0`
        and tensor.dtype in pattern.dtypes
        and tensor.dtype == bound_dtypes.setdefault(pattern.type_alias, tensor.dtype)
        for pattern, tensor in zip(key, tensors, strict=True)
    )


def _read_operator_name(fields: _Fields, entry_line: int) -> str:
    if (key := "op" if "op" in fields else "func") not in fields:
        raise ListError("expected `op:` or `func:` in each entry", entry_line)
    line, node = fields[key]
    pattern, expectation = _ENTRY_PATTERNS[key]
    if not (match := pattern.fullmatch(text := read_string(node, key).strip())):
        raise ListError(f"`{key}:` takes {expectation}, not {quote_excerpt(text)}", line)
    return match[1] if "::" in match[1] else f"aten::{match[1]}"


def _get_field(fields: _Fields, key: str) -> yaml.Node | None:
    """Return the value of `key`, or None if it is absent or null."""
    _, node = fields.get(key, (0, None))
    return node if node and node.tag != "tag:yaml.org,2002:null" else None


def _read_kernel_keys(fields: _Fields) -> list[KernelKey]:
    kernels = _get_field(fields, "kernels")
    keys: list[KernelKey] = []
    for kernel in read_sequence(kernels, "`kernels`") if kernels else ():
        kernel_fields = read_mapping(kernel, "a kernel")
        if not _get_field(kernel_fields, "kernel_name"):
            raise ListError("expected `kernel_name:` in each kernel", get_line(kernel))
        if arg_meta := _get_field(kernel_fields, "arg_meta"):
            items = read_mapping(arg_meta, "`arg_meta`").values()
            keys.append([_read_pattern(node, fields) for _, node in items])
        else:
            keys.append(None)
    return keys


def _read_pattern(node: yaml.Node, fields: _Fields) -> TensorPattern:
    aliases = read_sequence(node, "an item of `arg_meta`")
    if len(aliases) != 2:
        raise ListError("expected a type alias and a dim order alias, as [T0, D0]", get_line(node))
    type_alias, order_alias = aliases
    dtypes = frozenset(map(_read_dtype, _resolve_alias(type_alias, "type_alias", fields)))
    dim_order = tuple(map(_read_dim, _resolve_alias(order_alias, "dim_order_alias", fields)))
    return TensorPattern(type_alias.value, dtypes, dim_order)


def _resolve_alias(alias: yaml.Node, section: str, fields: _Fields) -> list[yaml.Node]:
    """Return the items that `section` of the entry with `fields` defines for `alias`."""
    name, table = read_string(alias, "an alias"), _get_field(fields, section)
    definitions = read_mapping(table, f"`{section}`") if table else {}
    if name not in definitions:
        raise ListError(f"`{section}` does not define {quote_excerpt(name)}", get_line(alias))
    return read_sequence(definitions[name][1], f"{quote_excerpt(name)} in `{section}`")


def _read_dtype(node: yaml.Node) -> int:
    if (name := read_string(node, "a dtype")) not in _ALIAS_DTYPES:
        message = f"ExecuTorch's generator has no dtype {quote_excerpt(name)}"
        raise ListError(f"{message}, only {', '.join(_ALIAS_DTYPES)}", get_line(node))
    return Dtype[name]


def _read_dim(node: yaml.Node) -> int:
    if not (isinstance(node.value, str) and re.fullmatch("[0-9]{1,3}", node.value)):
        raise ListError("a dim order alias is one list of dims, such as [0, 1]", get_line(node))
    return int(node.value)
