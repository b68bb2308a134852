"""ONNX Runtime's reduced-operator config: lines of `domain;opset[,opset];Op[{types}][,Op]`."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .errors import ListError, quote_excerpt
from .kernel_types import (
    CPP_TYPES,
    INPUT_0,
    KERNEL_TYPES,
    REDUCIBLE_SLOTS,
    REGISTRATION,
    TRIPLE,
    AllowedTypes,
    Slot,
    find_required_types,
    is_always_kept,
    is_type_always_built,
    iter_reducible_types,
)
from .model import (
    KEEPS_ALL,
    MAX_ENTRIES,
    NOT_LISTED,
    TOO_MANY_ENTRIES,
    UNTYPED,
    KernelRequirement,
    ListEntry,
)

MAX_NAME_LENGTH = 256
_GLOBAL_TYPES = "!globally_allowed_types"
_EMPTY_MEANS_ALL = "!no_ops_specified_means_all_ops_are_required"
_HEADING = "# domain;opset;operators\n"
_LINE_END = re.compile(r"\r\n?|\n")
_OPSET = re.compile(r"\s*[+-]?\d{1,20}\s*")
_OPERATOR_NAME = re.compile(r"[^,{]*")
_SEPARATOR = re.compile(r"\s*(,|$)")
_INVALID_NAME_CHARACTER = re.compile(r"""[\s#"'}\[\]]""")
_JSON_DECODER = json.JSONDecoder()


class _ConfigEntry(NamedTuple):
    opset: int
    types: AllowedTypes | None
    entry: ListEntry


@dataclass
class ReducedConfig:
    """A parsed config. Entries accumulate, and an operator's types apply to all its opsets."""

    entries_by_operator: dict[tuple[str, str], list[_ConfigEntry]] = field(default_factory=dict)
    global_types: frozenset[str] | None = None
    empty_means_all: bool = False
    has_operator_lines: bool = False
    has_operator_types: bool = False

    def keeps(
        self,
        domain: str,
        operator: str,
        first: int,
        last: int | None,
        input_type: str | None = None,
    ) -> bool:
        """Return whether the build keeps the kernel of `operator` for opsets `first` to `last`.

        `last` is None for an open-ended kernel. If `input_type` is given, the config must also
        allow it as the type of the first input.
        """
        if not (self._keeps_all or self._find_entries_in_range(domain, operator, first, last)):
            return False
        return input_type is None or self._allows_type(domain, operator, INPUT_0, input_type)

    @property
    def entries(self) -> list[ListEntry]:
        return [
            config_entry.entry
            for config_entries in self.entries_by_operator.values()
            for config_entry in config_entries
        ]

    @property
    def caveats(self) -> list[str]:
        return [KEEPS_ALL] if self._keeps_all else []

    def find_entries(self, kernel: KernelRequirement) -> list[ListEntry]:
        return self._find_entries_in_range(
            kernel.domain, kernel.operator, kernel.first_opset, kernel.last_opset
        )

    def explain_gap(self, kernel: KernelRequirement, check_types: bool) -> str | None:
        if self.keeps(kernel.domain, kernel.operator, kernel.first_opset, kernel.last_opset):
            return self._explain_type_gap(kernel) if check_types else None
        config_entries = self.entries_by_operator.get(_get_operator_key(kernel))
        if not config_entries:
            return NOT_LISTED
        opsets = sorted({config_entry.opset for config_entry in config_entries})
        opset_list = ", ".join(map(str, opsets[:10]))
        return f"listed for opset {opset_list}, and this kernel is for {_format_range(kernel)}"

    def _explain_type_gap(self, kernel: KernelRequirement) -> str | None:
        key = _get_operator_key(kernel)
        last_typed_entry = None
        for config_entry in self.entries_by_operator.get(key, ()):
            if config_entry.types is not None:
                last_typed_entry = config_entry
        for slot, type_ in find_required_types(kernel):
            if last_typed_entry and _omits_filtered_slot(kernel, slot, last_typed_entry):
                return (
                    f"line {last_typed_entry.entry.line} has types, but none{_format_slot(slot)}, "
                    "which is an error in ONNX Runtime's build script"
                )
            if is_type_always_built(kernel, slot, type_):
                continue
            if not self._allows_type(*key, slot, type_):
                return self._explain_excluded_type(slot, type_)
            # ONNX Runtime does not merge types: an operator's last types replace all earlier ones.
            if last_typed_entry and not self._allows_type(*key, slot, type_, [last_typed_entry]):
                description = f"{type_}{_format_slot(slot)}" if type_ else "any type"
                return (
                    f"the list allows {description}, but ONNX Runtime keeps only "
                    f"the types on line {last_typed_entry.entry.line}: give each entry all of them"
                )
        return None

    def format_minimal_list(self, kernels: Collection[KernelRequirement]) -> str:
        types: dict[tuple[str, str], dict[Slot, set[str | None]]] = defaultdict(dict)
        opsets: dict[tuple[str, str], list[int]] = defaultdict(list)
        # Newest first, since one listed opset can cover several versions of an operator.
        for kernel in sorted(kernels, key=lambda kernel: (-kernel.first_opset, -kernel.since)):
            selected_opsets = opsets[_get_operator_key(kernel)]
            if not any(
                _is_in_range(opset, kernel.first_opset, kernel.last_opset)
                for opset in selected_opsets
            ):
                selected_opsets.append(kernel.since)
            for slot, type_ in (*iter_reducible_types(kernel), *find_required_types(kernel)):
                if slot in REDUCIBLE_SLOTS.get(_get_operator_key(kernel), ()):
                    types[_get_operator_key(kernel)].setdefault(slot, set()).add(type_)
        lines: dict[tuple[str, int], list[str]] = defaultdict(list)
        for (domain, operator), selected_opsets in sorted(opsets.items()):
            suffix = _encode_types(types[domain, operator]) if self.has_operator_types else ""
            for opset in selected_opsets:
                lines[domain, opset].append(operator + suffix)
        text = "".join(
            f"{domain};{opset};{','.join(names)}\n"
            for (domain, opset), names in sorted(lines.items())
        )
        return _HEADING + self._format_global_types(kernels) + text

    def _format_global_types(self, kernels: Collection[KernelRequirement]) -> str:
        """Return the `!globally_allowed_types` line for `kernels`.

        Return "" if this config has no such line, or the line cannot name a required type.
        """
        required_types = {
            part
            for kernel in kernels
            for slot, type_ in find_required_types(kernel)
            if not is_type_always_built(kernel, slot, type_)
            for part in (type_ or "").split(",")
        }
        can_name_all = required_types.issubset(CPP_TYPES.values())
        if self.global_types is None or not required_types or not can_name_all:
            return ""
        return f"{_GLOBAL_TYPES};{','.join(sorted(required_types))}\n"

    @property
    def _keeps_all(self) -> bool:
        return self.empty_means_all and not self.has_operator_lines

    def _find_entries_in_range(
        self, domain: str, operator: str, first: int, last: int | None
    ) -> list[ListEntry]:
        config_entries = self.entries_by_operator.get((domain, operator), ())
        return [
            config_entry.entry
            for config_entry in config_entries
            if _is_in_range(config_entry.opset, first, last)
        ]

    def _explain_excluded_type(self, slot: Slot, type_: str | None) -> str:
        if type_ is None:
            return f"the list restricts the type{_format_slot(slot)}, which the model leaves open"
        if self.global_types is None:
            return f"{type_}{_format_slot(slot)} is not among its listed types"
        if not set(type_.split(",")).issubset(CPP_TYPES.values()):
            return (
                f"its kernel is selected by {type_}, which {_GLOBAL_TYPES} cannot name: "
                "remove that line, or list types by operator"
            )
        return f"{type_}{_format_slot(slot)} is not among the globally allowed types"

    def _allows_type(
        self,
        domain: str,
        operator: str,
        slot: Slot,
        type_: str | None,
        candidates: Sequence[_ConfigEntry] = (),
    ) -> bool:
        """Return whether `type_` is allowed in `slot`, by `candidates` or else by any entry."""
        if is_always_kept(domain, operator, slot, type_):
            return True
        if self.global_types is not None:
            return type_ is not None and self.global_types.issuperset(type_.split(","))
        if slot not in REDUCIBLE_SLOTS.get((domain, operator), ()):
            return True
        config_entries = candidates or self.entries_by_operator.get((domain, operator))
        return not config_entries or any(
            config_entry.types is None
            or type_ in config_entry.types.get(slot, () if slot == TRIPLE else (type_,))
            for config_entry in config_entries
        )


def parse_reduced_config(text: str) -> ReducedConfig:
    if text.startswith("\ufeff"):
        raise ListError(
            "ONNX Runtime takes the byte-order mark for part of this line: "
            "save the list as UTF-8 without one",
            1,
        )
    config = ReducedConfig()
    entry_count = 0
    for line_number, line in enumerate(map(str.strip, _LINE_END.split(text)), 1):
        if not line or line.startswith("#"):
            continue
        if line.startswith("!"):
            _read_directive(config, line, line_number)
        else:
            for key, config_entry in _read_line(config, line, line_number):
                entry_count += 1
                if entry_count > MAX_ENTRIES:
                    raise ListError(TOO_MANY_ENTRIES, line_number)
                config.entries_by_operator.setdefault(key, []).append(config_entry)
        if config.has_operator_types and config.global_types is not None:
            raise ListError(
                f"{_GLOBAL_TYPES} cannot be combined with an operator's types", line_number
            )
    return config


def _read_directive(config: ReducedConfig, line: str, line_number: int) -> None:
    name, *values = line.split(";")
    if line == _EMPTY_MEANS_ALL:
        config.empty_means_all = True
    elif name != _GLOBAL_TYPES or not values or any(values[1:]):
        expected = f"{_GLOBAL_TYPES};TYPE,... or {_EMPTY_MEANS_ALL}"
        raise ListError(f"expected {expected}, not {quote_excerpt(line)}", line_number)
    elif config.global_types is not None:
        raise ListError(f"{_GLOBAL_TYPES} is given twice", line_number)
    else:
        config.global_types = frozenset(map(str.strip, values[0].split(",")))
        if unknown_types := config.global_types.difference(CPP_TYPES.values()):
            valid_types = ", ".join(CPP_TYPES.values())
            raise ListError(
                f"{quote_excerpt(min(unknown_types))} is not one of the types {valid_types}",
                line_number,
            )


def _read_line(
    config: ReducedConfig, line: str, line_number: int
) -> Iterator[tuple[tuple[str, str], _ConfigEntry]]:
    fields = line.split(";")
    if len(fields) != 3:
        raise ListError(
            f"expected domain;opset;Op,Op... and not {quote_excerpt(line)}", line_number
        )
    domain = _parse_name(fields[0], line_number)
    opset_texts = fields[1].split(",")
    if not all(map(_OPSET.fullmatch, opset_texts)):
        raise ListError(f"expected opset numbers, not {quote_excerpt(fields[1])}", line_number)
    opsets = dict.fromkeys(map(int, opset_texts))
    config.has_operator_lines = True
    for operator, types in _parse_operators(fields[2], line_number):
        config.has_operator_types |= types is not None
        for opset in opsets:
            entry = ListEntry(f"{domain};{operator}", f"{domain};{opset};{operator}", line_number)
            yield (domain, operator), _ConfigEntry(opset, types, entry)


def _parse_operators(text: str, line_number: int) -> Iterator[tuple[str, AllowedTypes | None]]:
    offset = 0
    while offset < len(text):
        name_match = _OPERATOR_NAME.match(text, offset)
        assert name_match
        operator = _parse_name(name_match[0], line_number)
        types = None
        offset = name_match.end()
        if text.startswith("{", offset):
            try:
                document, offset = _JSON_DECODER.raw_decode(text, offset)
                types = _decode_types(document)
            except (ValueError, RecursionError):
                example = '{"inputs": {"0": ["float"]}}'
                message = f"the types of {quote_excerpt(operator)} are not JSON such as {example}"
                raise ListError(message, line_number) from None
        separator = _SEPARATOR.match(text, offset)
        if not separator or (types is not None and not operator):
            raise ListError("expected types between an operator and a comma", line_number)
        offset = separator.end()
        if operator:
            yield operator, types


def _parse_name(text: str, line_number: int) -> str:
    name = text.strip()
    if len(name) > MAX_NAME_LENGTH:  # each entry repeats its domain and its operator
        raise ListError(
            f"{quote_excerpt(name)} is longer than {MAX_NAME_LENGTH} characters", line_number
        )
    if _INVALID_NAME_CHARACTER.search(name) or not name.isprintable():
        advice = "a comment needs its own line" if "#" in name else "commas alone separate names"
        raise ListError(
            f"ONNX Runtime would take {quote_excerpt(name)} for one name: {advice}", line_number
        )
    return name


def _decode_types(document: dict[str, Any]) -> AllowedTypes:
    types: dict[Slot, frozenset[str]] = {}
    for direction, value in document.items():
        match direction, value:
            case "inputs" | "outputs", dict():
                types |= {
                    (direction, int(index)): frozenset(_validate_strings(names))
                    for index, names in value.items()
                }
            case "custom", list():
                types[TRIPLE] = frozenset(",".join(_validate_strings(names)) for names in value)
            case _:
                raise ValueError(direction)
    return types


def _validate_strings(value: object) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError(value)
    return value


def _encode_types(types: dict[Slot, set[str | None]]) -> str:
    document: dict[str, Any] = {}
    for (direction, index), slot_types in sorted(types.items()):
        parts = {part for type_ in slot_types for part in (type_ or "").split(",")}
        if not parts.issubset(KERNEL_TYPES.values()):  # a type is not known, or has no C++ name
            return ""
        names = sorted(filter(None, slot_types))
        if (direction, index) == TRIPLE:
            document[direction] = [name.split(",") for name in names]
        else:
            document.setdefault(direction, {})[index] = names
    return json.dumps(document) if document else ""


def _omits_filtered_slot(kernel: KernelRequirement, slot: Slot, config_entry: _ConfigEntry) -> bool:
    """Return whether `config_entry` lacks `slot`, which filters a typed registration."""
    if kernel.registered_type in (UNTYPED, None) or slot in (REGISTRATION, TRIPLE):
        return False
    return slot not in (config_entry.types or {})


def _get_operator_key(kernel: KernelRequirement) -> tuple[str, str]:
    return kernel.domain, kernel.operator


def _is_in_range(opset: int, first: int, last: int | None) -> bool:
    return first <= opset and (last is None or opset <= last)


def _format_range(kernel: KernelRequirement) -> str:
    first, last = kernel.first_opset, kernel.last_opset
    if last is None:
        return f"opset {first} and later"
    return f"opset {first}" if first == last else f"opset {first} to {last}"


def _format_slot(slot: Slot) -> str:
    """Return a suffix such as " of input 0", or "" if `slot` is not an input or output."""
    direction, index = slot
    return f" of {direction[:-1]} {index}" if direction in ("inputs", "outputs") else ""
