"""ExecuTorch's reading of the selected-operators YAML, which is stricter than PyTorch's."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import yaml

from .errors import ListError, quote_excerpt
from .executorch_dtypes import format_dtype
from .executorch_switches import get_dtype_switches, get_metadata_name, get_switch_name
from .model import KEEPS_ALL, CallRequirement, ListEntry, TensorArgument
from .selected_operators import SelectedOperators, parse_selected_operators

DEFAULT_KEY = "default"
_KERNEL_KEY = re.compile(r"v\d+(/\d{1,3};[\d,]*(\|\d{1,3};[\d,]*)*)?")


@dataclass(frozen=True)
class ExecuTorchOperators:
    selected: SelectedOperators
    dtypes: Mapping[str, frozenset[int]]
    """For each operator that has a kernel key, the dtypes that it keeps. Empty keeps all."""

    @property
    def entries(self) -> list[ListEntry]:
        """Every operator, root or not: kernels do not call each other through the registry."""
        return [
            ListEntry(name, name, operator.line)
            for name, operator in self.selected.operators.items()
        ]

    @property
    def caveats(self) -> list[str]:
        return [KEEPS_ALL] if self.selected.include_all_operators else []

    @cached_property
    def selects_dtypes(self) -> bool:
        """Whether any entry names a dtype. If none does, the build has no dtype selection."""
        return any(self.dtypes.values())

    def find_entries(self, call: CallRequirement) -> list[ListEntry]:
        """Return the entries for `call`, and for operators whose dtypes its kernel checks."""
        switches = get_dtype_switches(call) if self.selects_dtypes else set()
        names = {call.name, *(get_metadata_name(switch.name) for switch in switches)}
        return [
            entry
            for name in sorted(names)
            for entry in self.selected.find_entries(CallRequirement(name))
        ]

    def explain_gap(self, call: CallRequirement, check_types: bool) -> str | None:
        if self.selected.include_all_operators:
            has_no_keys = call.name in self.selected.kernel_keys and call.name not in self.dtypes
            return "its list of keys in et_kernel_metadata is empty" if has_no_keys else None
        if reason := self.selected.explain_gap(call, check_types):
            return reason
        entry = self.selected.find_entries(call)[0]
        if not self.selected.operators[entry.name].is_root_operator:
            return f"line {entry.line} sets is_root_operator to false, so it is not registered"
        if call.name not in self.dtypes:
            return "it has no key in et_kernel_metadata, so it is not registered"
        return self._explain_missing_dtypes(call) if check_types and self.selects_dtypes else None

    def format_minimal_list(self, calls: Collection[CallRequirement]) -> str:
        keys = defaultdict(set)
        for call in calls:
            tensors = _list_key_tensors(call) if self.selects_dtypes else []
            keys[call.name].add(_format_kernel_key(tensors) if tensors else DEFAULT_KEY)
            # The keys so far are those that gen_oplist derives from the model.
            derived_pairs = {(call.name, tensor.dtype) for tensor in tensors}
            for switch in get_dtype_switches(call) if self.selects_dtypes else ():
                name = get_metadata_name(switch.name)
                if (name, switch.dtype) not in derived_pairs:
                    keys[name].add(format_dtype_key(switch.dtype))
        document = self.selected.build_document({call.name for call in calls})
        metadata = {name: sorted(operator_keys) for name, operator_keys in keys.items()}
        return yaml.safe_dump(document | {"et_kernel_metadata": metadata})

    @cached_property
    def _dtypes_by_switch(self) -> dict[str, list[frozenset[int]]]:
        """The dtype sets of each switch name. Any one may accept a dtype, even without keys."""
        dtypes = defaultdict(list)
        for name in self.selected.kernel_keys:
            dtypes[get_switch_name(name)].append(self.dtypes.get(name, frozenset()))
        return dict(dtypes)

    def _explain_missing_dtypes(self, call: CallRequirement) -> str | None:
        missing_switches = [
            switch
            for switch in sorted(get_dtype_switches(call))
            if not any(
                not allowed_dtypes or switch.dtype in allowed_dtypes
                for allowed_dtypes in self._dtypes_by_switch.get(switch.name, ())
            )
        ]
        if not missing_switches:
            return None
        dtypes = ", ".join(format_dtype(switch.dtype) for switch in missing_switches)
        # All the switches of one call have one name.
        if (name := get_metadata_name(missing_switches[0].name)) != call.name:
            return f"its kernel checks the keys of {name}, which lack dtype {dtypes}"
        return f"its keys in et_kernel_metadata lack dtype {dtypes}, which its kernel switches on"


def parse_executorch_operators(text: str) -> ExecuTorchOperators:
    selected = parse_selected_operators(text)
    if selected.is_flat:
        raise ListError("a flat list is PyTorch's: ExecuTorch needs `operators:`", 1)
    return ExecuTorchOperators(selected, parse_kernel_keys(selected))


def parse_kernel_keys(selected: SelectedOperators) -> dict[str, frozenset[int]]:
    return {name: _parse_key_dtypes(keys) for name, keys in selected.kernel_keys.items() if keys}


def format_dtype_key(dtype: int) -> str:
    """Return a kernel key with only `dtype`, and no dim order."""
    return f"v1/{dtype:d};"


def _parse_key_dtypes(keys: list[tuple[str, int]]) -> frozenset[int]:
    for key, line in keys:
        if key != DEFAULT_KEY and not _KERNEL_KEY.fullmatch(key):
            raise ListError(
                f"expected default or a key like v1/6;0,1, not {quote_excerpt(key)}", line
            )
    # The build stops reading at `default`, which therefore keeps all dtypes only if it comes first.
    typed_keys = takewhile(lambda key: "/" in key, (key for key, _ in keys))
    return frozenset(int(dtype) for key in typed_keys for dtype in re.findall(r"[/|](\d+);", key))


def _list_key_tensors(call: CallRequirement) -> list[TensorArgument]:
    """Return the tensors in the kernel key of `call`. A list contributes its first tensor."""
    items = (
        argument[0] if isinstance(argument, tuple) and argument else argument
        for argument in call.arguments
    )
    return [item for item in items if isinstance(item, TensorArgument)]


def _format_kernel_key(tensors: list[TensorArgument]) -> str:
    parts = (f"{tensor.dtype};{','.join(map(str, tensor.dim_order))}" for tensor in tensors)
    return "v1/" + "|".join(parts)
