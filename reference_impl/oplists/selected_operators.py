"""PyTorch's reading of the selected-operators YAML, and of the older flat list of names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from .errors import ListError, quote_excerpt
from .model import KEEPS_ALL, NOT_LISTED, CallRequirement, ListEntry
from .yaml_nodes import compose_yaml, get_line, read_bool, read_mapping, read_sequence, read_string

_LIST_FLAGS = ("include_all_operators", "include_all_non_op_selectives")
_LIST_SEQUENCES = ("debug_info", "custom_classes", "build_features")
_LIST_KEYS = ("operators", *_LIST_FLAGS, *_LIST_SEQUENCES, "kernel_metadata", "et_kernel_metadata")
_OPERATOR_FLAGS = ("include_all_overloads", "is_root_operator", "is_used_for_training")
_OPERATOR_KEYS = (*_OPERATOR_FLAGS, "name", "debug_info")


class SelectedOperator(NamedTuple):
    line: int
    include_all_overloads: bool = True
    is_root_operator: bool = True
    is_used_for_training: bool = True


@dataclass(frozen=True)
class SelectedOperators:
    operators: Mapping[str, SelectedOperator]
    is_flat: bool = False
    include_all_operators: bool = False
    include_all_non_op_selectives: bool = False
    unchecked: Mapping[str, Any] = field(default_factory=dict)
    """Dtypes by kernel tag, custom classes and build features. Only a traced run can check them."""
    kernel_keys: Mapping[str, list[tuple[str, int]]] = field(default_factory=dict)
    """ExecuTorch's `et_kernel_metadata`, with the line of each key."""

    def keeps(self, name: str) -> bool:
        """Return whether the build keeps the operator `name`, given as `ns::name[.overload]`."""
        return self.include_all_operators or bool(self._find_matching_names(name))

    @property
    def entries(self) -> list[ListEntry]:
        """The root operators. A model does not show whether the other operators are used."""
        return [
            ListEntry(name, name, operator.line)
            for name, operator in self.operators.items()
            if operator.is_root_operator
        ]

    @property
    def caveats(self) -> list[str]:
        if self.include_all_operators:
            return [KEEPS_ALL]
        unchecked_items = list(self.unchecked) if self._is_traced else []
        if self._non_root_operators:
            unchecked_items.append("operators that are not root operators")
        if not unchecked_items:
            return []
        return [f"Not checked, as only a traced run shows them: {', '.join(unchecked_items)}."]

    def find_entries(self, call: CallRequirement) -> list[ListEntry]:
        return [
            ListEntry(name, name, self.operators[name].line)
            for name in self._find_matching_names(call.name)
        ]

    def explain_gap(self, call: CallRequirement, check_types: bool) -> str | None:
        if self.keeps(call.name):
            return None
        if operator := self.operators.get(strip_overload(call.name)):
            return f"line {operator.line} sets include_all_overloads to false"
        return NOT_LISTED

    def format_minimal_list(self, calls: Collection[CallRequirement]) -> str:
        names = {call.name for call in calls}
        if self.is_flat:
            # In a flat list, a name without an overload selects every overload.
            return yaml.safe_dump(
                sorted(
                    name for name in names if "." not in name or strip_overload(name) not in names
                )
            )
        # Without include_all_non_op_selectives, a list with no traced dtypes would build no dtype.
        document = self.build_document(names)
        document["include_all_non_op_selectives"] = not self._is_traced
        for name, operator in self._non_root_operators.items():
            flags = {flag: getattr(operator, flag) for flag in _OPERATOR_FLAGS}
            root_flags = document["operators"].get(name, {})
            document["operators"][name] = {
                flag: flags[flag] or root_flags.get(flag, False) for flag in flags
            }
        return yaml.safe_dump(document | dict(self.unchecked))

    def build_document(self, names: Collection[str]) -> dict[str, Any]:
        """Return a document with exactly the operators `names`, preserving their training flags."""
        operators = {}
        for name in names:
            training_flags = [
                self.operators[match].is_used_for_training
                for match in self._find_matching_names(name)
            ]
            operators[name] = {
                "include_all_overloads": False,
                "is_root_operator": True,
                "is_used_for_training": any(training_flags) or not training_flags,
            }
        return {"include_all_operators": False, "operators": operators}

    @property
    def _non_root_operators(self) -> dict[str, SelectedOperator]:
        """The operators that only the kernels of other operators call."""
        return {
            name: operator
            for name, operator in self.operators.items()
            if not operator.is_root_operator
        }

    @property
    def _is_traced(self) -> bool:
        keeps_all_non_operators = self.include_all_operators or self.include_all_non_op_selectives
        return bool(self.unchecked) and not keeps_all_non_operators

    def _find_matching_names(self, name: str) -> list[str]:
        """Return the entries that select `name`: itself, then one that includes all overloads."""
        matches = [name] if name in self.operators else []
        base_name = strip_overload(name)
        if (
            base_name != name
            and base_name in self.operators
            and self.operators[base_name].include_all_overloads
        ):
            matches.append(base_name)
        return matches


def strip_overload(name: str) -> str:
    return name.partition(".")[0]


def parse_selected_operators(text: str) -> SelectedOperators:
    root = compose_yaml(text)
    if isinstance(root, yaml.SequenceNode):
        return _read_flat_list(root)
    if not isinstance(root, yaml.MappingNode):
        line = get_line(root) if root else 1
        raise ListError("expected `operators:`, or a `- ns::name` on each line", line)
    nodes = {key: node for key, (_, node) in read_mapping(root, "the list", _LIST_KEYS).items()}
    flags = {key: read_bool(nodes[key], key) for key in _LIST_FLAGS if key in nodes}
    sequences = {key: read_sequence(nodes[key], key) for key in _LIST_SEQUENCES if key in nodes}
    operator_nodes = read_mapping(nodes["operators"], "operators") if "operators" in nodes else {}
    dtypes = _read_string_lists(nodes, "kernel_metadata")
    unchecked: dict[str, Any] = {
        "kernel_metadata": {tag: [name for name, _ in items] for tag, items in dtypes.items()}
    }
    for key in _LIST_SEQUENCES[1:]:
        unchecked[key] = [read_string(node, key) for node in sequences.get(key, ())]
    operators = {
        _validate_name(name, line): _read_operator(name, line, node)
        for name, (line, node) in operator_nodes.items()
    }
    return SelectedOperators(
        operators,
        unchecked={key: value for key, value in unchecked.items() if value},
        kernel_keys=_read_string_lists(nodes, "et_kernel_metadata"),
        **flags,
    )


def _read_flat_list(root: yaml.SequenceNode) -> SelectedOperators:
    operators = {}
    for node in root.value:
        line = get_line(node)
        operators[_validate_name(read_string(node, "an entry"), line)] = SelectedOperator(line)
    return SelectedOperators(operators, is_flat=True)


def _validate_name(name: str, line: int) -> str:
    if any(map(str.isspace, name)):
        raise ListError(
            f"the build would take {quote_excerpt(name)} for one name, spaces and all", line
        )
    return name


def _read_operator(name: str, line: int, node: yaml.Node) -> SelectedOperator:
    fields = read_mapping(node, quote_excerpt(name), _OPERATOR_KEYS)
    nodes = {key: value for key, (_, value) in fields.items()}
    if "name" in nodes and read_string(nodes["name"], "name") != name:
        raise ListError(f"name must repeat {quote_excerpt(name)}", get_line(nodes["name"]))
    if "debug_info" in nodes:
        read_sequence(nodes["debug_info"], "debug_info")
    flags = {key: read_bool(nodes[key], key) for key in _OPERATOR_FLAGS if key in nodes}
    return SelectedOperator(line, **flags)


def _read_string_lists(nodes: dict[str, yaml.Node], key: str) -> dict[str, list[tuple[str, int]]]:
    """Read `nodes[key]` as a mapping from a name to a list of (string, line) pairs."""
    return {
        name: [
            (read_string(item, key), get_line(item))
            for item in read_sequence(node, quote_excerpt(name))
        ]
        for name, (_, node) in (read_mapping(nodes[key], key) if key in nodes else {}).items()
    }
