"""An `a;b;c` string of exact operator names, as PyTorch's `op_allowlist.h` reads it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from .errors import ListError, quote_excerpt
from .model import MAX_ENTRIES, NOT_LISTED, TOO_MANY_ENTRIES, CallRequirement, ListEntry
from .selected_operators import strip_overload


@dataclass(frozen=True)
class NameList:
    names: Mapping[str, ListEntry]
    caveats: Sequence[str] = ()
    separator: str = ";"
    """The separator that `format_minimal_list` writes between names."""

    @property
    def entries(self) -> list[ListEntry]:
        return list(self.names.values())

    def find_entries(self, call: CallRequirement) -> list[ListEntry]:
        return [self.names[call.name]] if call.name in self.names else []

    def explain_gap(self, call: CallRequirement, check_types: bool) -> str | None:
        if call.name in self.names:
            return None
        if (base_name := strip_overload(call.name)) in self.names:
            return f"names are exact here, so {base_name} does not admit it"
        return NOT_LISTED

    def format_minimal_list(self, calls: Collection[CallRequirement]) -> str:
        return self.separator.join(sorted({call.name for call in calls})) + "\n"


def parse_name_list(text: str) -> NameList:
    """Parse `text`, ignoring the byte-order mark and whitespace of the file around the list."""
    body = text.removeprefix("\ufeff").lstrip()
    line = text.count("\n", 0, len(text) - len(body)) + 1
    names = dict.fromkeys(filter(None, body.rstrip().split(";")))
    if len(names) > MAX_ENTRIES:
        raise ListError(TOO_MANY_ENTRIES, line)
    for name in names:
        if not name.isprintable() or any(char in name for char in " ,\"'"):
            advice = "write one line, with only ; between names"
            raise ListError(f"{quote_excerpt(name)} would be one name: {advice}", line)
    return NameList({name: ListEntry(name, name, line) for name in names})
