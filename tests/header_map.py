"""Map each function and macro of ExecuTorch's tensor_util.h to the methods that reach it."""

import re

from opconform.adapters.executorch import calls
from opconform.adapters.executorch.package import HEADER, Package

DEFINITION_PATTERN = re.compile(
    r"^#define (ET_\w+)(?:.*\\\n)*.*"  # a macro
    r"|^constexpr \w+ (\w+) =.*"
    r"|^(?:ET_\w+ )?(?:inline )?(?:bool|void|Error|s?size_t)\s(\w+)\([^{;]*(?:;|\{\n(?:.*\n)*?\})",
    re.MULTILINE,
)


def find_identifiers(code):
    """Return the identifiers of C++ `code`, outside comments and string literals."""
    return set(re.findall(r"\w+", re.sub(r'//.*|"(?:[^"\\]|\\.)*"', "", code)))


def read_header_definitions():
    """Return the source of each definition by name, with overloads concatenated."""
    sources = {}
    for match in DEFINITION_PATTERN.finditer((Package.locate(None).root / HEADER).read_text()):
        name = match[match.lastindex]
        sources[name] = sources.get(name, "") + match[0]
    return sources


def map_definitions_to_methods():
    """Return the contract methods that reach each definition, directly or transitively."""
    header_sources = read_header_definitions()
    helper_sources = {
        name: source for name, source in calls.DEFINITIONS if name not in calls.CALL_SOURCES
    }
    methods_by_definition = {name: set() for name in header_sources}
    for function, source in calls.CALL_SOURCES.items():
        method = max((name for name in calls.METHODS if function.startswith(name)), key=len)
        reached_names = set()
        pending_sources = [source.partition("{")[2]]
        while pending_sources:
            new_names = find_identifiers(pending_sources.pop()) - reached_names
            reached_names |= new_names
            pending_sources += [
                header_sources.get(name) or helper_sources.get(name, "") for name in new_names
            ]
        for name in reached_names & header_sources.keys():
            methods_by_definition[name].add(method)
    return methods_by_definition
