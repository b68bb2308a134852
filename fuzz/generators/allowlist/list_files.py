"""Operator list files: ONNX Runtime's reduced-operator config, and PyTorch's YAML."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct, field

from opconform.fuzz.cases import CaseKind, GeneratedCases
from opconform.fuzz.generators.allowlist.allowlists import OPERATORS
from opconform.fuzz.generators.weights import expand_weights
from opconform.fuzz.source import Source
from opconform.reference_impl.oplists.kernel_types import CPP_TYPES, INPUT_0, REDUCIBLE_SLOTS

# Operators whose kernels are registered for each type of their first input.
_TYPED_OPERATORS = ("ReduceProd", "ReduceSum", "Max", "MaxPool", "Abs")
_TYPES = ("int64_t", "int32_t", "float", "double")
_OPSETS = (11, 12, 13, 1, 21)
_DOMAINS = expand_weights(("ai.onnx", 3), ("ai.onnx.ml", 1), ("com.microsoft", 1))
# The operators whose kernels can be reduced by the type of the first input. GatherPacked's kernels
# are registered for pairs of types, which a `KernelName` cannot represent.
_REDUCIBLE_OPERATORS = [
    (domain, operator)
    for (domain, operator), slots in REDUCIBLE_SLOTS.items()
    if INPUT_0 in slots and operator != "GatherPacked"
]
_ALL_TYPES = (*_TYPES, *CPP_TYPES.values())


class ConfigLineEntry(NamedTuple):
    operator: str
    types: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.operator + (json.dumps({"inputs": {"0": self.types}}) if self.types else "")


class ConfigLine(NamedTuple):
    domain: str
    opsets: tuple[int, ...]
    entries: tuple[ConfigLineEntry, ...]

    def __str__(self) -> str:
        opsets = ",".join(map(str, self.opsets))
        entries = ",".join(map(str, self.entries))
        return f"{self.domain};{opsets};{entries}"


class KernelName(NamedTuple):
    domain: str
    operator: str
    opset: int
    input_type: str | None = None

    def __str__(self) -> str:
        type_suffix = f" for {self.input_type}" if self.input_type else ""
        return f"is {self.operator}{type_suffix} kept at opset {self.opset} of {self.domain}?"


class ConfigQuery(Struct, frozen=True, gc=False):
    """Asks whether a reduced-operator config keeps `kernel`."""

    lines: tuple[ConfigLine, ...]
    kernel: KernelName
    commented: bool = False
    """Whether the file starts with a commented-out line that would keep `kernel`."""
    global_types: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The contents of the config file."""
        header = ""
        if self.commented:
            header += f"#{self.kernel.domain};{self.kernel.opset};{self.kernel.operator}\n\n"
        if self.global_types:
            header += f"!globally_allowed_types;{','.join(self.global_types)}\n"
        return header + "".join([f"{line}\n" for line in self.lines])

    def __str__(self) -> str:
        return f"{self.text}{self.kernel}"


def _extract_config_features(config: ConfigQuery) -> Iterator[str]:
    yield "config"
    if config.global_types:
        yield "global-types"
    kernel = config.kernel
    if any(len(line.opsets) > 1 and kernel.opset in line.opsets for line in config.lines):
        yield "line-of-several-opsets"
    entries = [
        entry
        for line in config.lines
        for entry in line.entries
        if line.domain == kernel.domain and entry.operator == kernel.operator
    ]
    typed_count = sum(1 for entry in entries if entry.types)
    if typed_count > 1:
        yield "two-entries-with-types"
    elif typed_count == 1 and len(entries) > 1:
        yield "entries-with-and-without-types"


def _generate_line(source: Source, allow_types: bool) -> ConfigLine:
    domain = source.choice(_DOMAINS)
    opsets = [source.choice(_OPSETS) for _ in source.repeat(3, 0.3, min_count=1)]
    entries = {}
    for _ in source.repeat(3, 0.4, min_count=1):
        has_types = allow_types and domain == "ai.onnx" and source.chance(0.5)
        min_count, max_count = (1, 2) if has_types else (0, 0)
        types = [source.choice(_TYPES) for _ in source.repeat(max_count, 0.3, min_count)]
        operator = source.choice(_TYPED_OPERATORS)
        entries[operator] = ConfigLineEntry(operator, tuple(dict.fromkeys(types)) if types else ())
    return ConfigLine(domain, tuple(dict.fromkeys(opsets)), tuple(entries.values()))


def _generate_untyped_config(source: Source) -> ConfigQuery:
    """Generate a query with the domain and opset of one line, and an operator from any line."""
    lines = [_generate_line(source, allow_types=False) for _ in source.repeat(4, 0.6, min_count=1)]
    line = source.choice(lines)
    operator_line = source.choice(lines)
    operator = source.choice(operator_line.entries).operator
    opset = source.choice(_OPSETS if source.chance(0.2) else line.opsets)
    kernel = KernelName(line.domain, operator, opset)
    return ConfigQuery(tuple(lines), kernel, commented=source.chance(0.15))


def _generate_typed_config(source: Source) -> ConfigQuery:
    """Generate lines with type lists, and a query for a kernel that one of them lists."""
    lines = [_generate_line(source, allow_types=True) for _ in source.repeat(4, 0.6, min_count=1)]
    line = source.choice(lines)
    operator, types = source.choice(line.entries)
    kernel = KernelName(
        line.domain, operator, source.choice(line.opsets), source.choice(types or _TYPES)
    )
    return ConfigQuery(tuple(lines), kernel)


def _generate_single_line_config(source: Source) -> ConfigQuery:
    """Generate one line, so that each operator has one entry, and a query for any type."""
    line = _generate_line(source, allow_types=True)
    operator = source.choice(line.entries).operator
    opset = source.choice(line.opsets)
    return ConfigQuery((line,), KernelName(line.domain, operator, opset, source.choice(_TYPES)))


def _generate_reduced_config(source: Source) -> ConfigQuery:
    """Generate a per-operator or global type list for one operator, usually a reducible one."""
    if source.chance(0.05):
        domain, operator = "ai.onnx", "Selu"  # does not support type reduction
    else:
        domain, operator = source.choice(_REDUCIBLE_OPERATORS)
    drawn_types = [source.choice(_ALL_TYPES) for _ in source.repeat(3, 0.4, min_count=1)]
    types = tuple(dict.fromkeys(drawn_types))
    input_type = source.choice(types if source.chance(0.2) else _TYPES)
    is_global = source.chance(0.3)
    line = ConfigLine(domain, (13,), (ConfigLineEntry(operator, () if is_global else types),))
    kernel = KernelName(domain, operator, 13, input_type)
    return ConfigQuery((line,), kernel, global_types=types if is_global else ())


_CONFIG_KIND = CaseKind(ConfigQuery, _extract_config_features)
REDUCED_CONFIGS = GeneratedCases(_CONFIG_KIND, _generate_reduced_config)
SINGLE_LINE_CONFIGS = GeneratedCases(_CONFIG_KIND, _generate_single_line_config)
UNTYPED_CONFIGS = GeneratedCases(_CONFIG_KIND, _generate_untyped_config)
TYPED_CONFIGS = GeneratedCases(_CONFIG_KIND, _generate_typed_config)


_OVERLOAD_SETTINGS = {
    None: "",
    True: "include_all_overloads: true",
    False: "include_all_overloads: false",
}


class SelectionQuery(Struct, frozen=True, gc=False):
    """Asks whether a PyTorch selective-build YAML file keeps the operator `name`."""

    entries: tuple[tuple[str, bool | None], ...]
    """Each operator with its `include_all_overloads` value, or None if the file omits it."""
    name: str
    include_all_operators: bool = field(default=False, name="everything")

    @property
    def text(self) -> str:
        """The contents of the YAML file."""
        lines = ["include_all_operators: true\n"] if self.include_all_operators else []
        lines.append("operators:\n")
        for operator, include_all_overloads in self.entries:
            lines.append(f"  {operator}: {{{_OVERLOAD_SETTINGS[include_all_overloads]}}}\n")
        return "".join(lines)

    def __str__(self) -> str:
        return f"{self.text}is {self.name} kept?"


def _extract_selection_features(selection: SelectionQuery) -> Iterator[str]:
    yield "selection"
    if "." in selection.name:
        yield "overload"


def _generate_selection(source: Source) -> SelectionQuery:
    entries = {
        source.choice(OPERATORS): source.choice((None, False, True))
        for _ in source.repeat(4, 0.6, min_count=1)
    }
    listed_name = source.choice(tuple(entries))
    base_name = listed_name.partition(".")[0]
    name = source.choice((listed_name, f"{base_name}.out", base_name, *OPERATORS[:3]))
    return SelectionQuery(tuple(entries.items()), name, include_all_operators=source.chance(0.1))


SELECTIONS = GeneratedCases(
    CaseKind(SelectionQuery, _extract_selection_features), _generate_selection
)
