"""Reading of YAML as nodes with line numbers, within limits on size and depth."""

from collections.abc import Collection

import yaml
from yaml.constructor import SafeConstructor

from .errors import ListError, quote_excerpt

MAX_DEPTH = 20
MAX_NODES = 300_000
_CHARACTERS_PER_NODE = 64
_SYNTAX_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "there is a no-break space, which YAML does not treat as a space",
    "```": "remove the Markdown fence",
}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_flatten_mapping = SafeConstructor().flatten_mapping


def compose_yaml(text: str) -> yaml.Node | None:
    try:
        _check_size(text)
        node: yaml.Node | None = yaml.compose(text, _Loader)
    except yaml.YAMLError as error:
        raise _convert_yaml_error(error, text) from None
    except UnicodeEncodeError as error:
        raise ListError("not Unicode text", text.count("\n", 0, error.start) + 1) from None
    return node


def get_line(node: yaml.Node | yaml.Event) -> int:
    return node.start_mark.line + 1 if node.start_mark else 1


def read_mapping(
    node: yaml.Node, description: str, allowed_keys: Collection[str] | None = None
) -> dict[str, tuple[int, yaml.Node]]:
    """Return the line and value of each key of `node`, which must be among `allowed_keys`.

    `description` names the node in error messages. The last of repeated keys wins, as in the real
    builds.
    """
    if not isinstance(node, yaml.MappingNode):
        raise ListError(f"{description} must be a mapping ({{}} if empty)", get_line(node))
    try:
        _flatten_mapping(node)
    except (yaml.YAMLError, RecursionError):
        raise ListError(f"{description} has a << that cannot be merged", get_line(node)) from None
    items = {
        read_string(key, f"a key of {description}"): (get_line(key), value)
        for key, value in node.value
    }
    for key, (line, _) in items.items():
        if allowed_keys is not None and key not in allowed_keys:
            raise ListError(
                f"{quote_excerpt(key)} is not a key of {description}: {', '.join(allowed_keys)}",
                line,
            )
    return items


def read_sequence(node: yaml.Node, description: str) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode):
        raise ListError(f"{description} must be a list ([] if empty)", get_line(node))
    return list(node.value)


def read_string(node: yaml.Node, description: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ListError(f"{description} must be a name", get_line(node))
    return str(node.value)


def read_bool(node: yaml.Node, description: str) -> bool:
    is_bool = isinstance(node, yaml.ScalarNode) and node.tag == "tag:yaml.org,2002:bool"
    if not is_bool or node.value.lower() not in SafeConstructor.bool_values:
        raise ListError(f"{description} must be true or false", get_line(node))
    return SafeConstructor.bool_values[node.value.lower()]


def _check_size(text: str) -> None:
    """Reject `text` if it is too deep, or too large once its aliases are expanded.

    This scans the event stream, because the composer recurses in C and could overflow the stack.
    """
    node_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in iter(_Loader(text).get_event, None):
        if isinstance(event, yaml.ScalarEvent):
            # Each alias of a long string costs as much as many short strings.
            anchor_sizes[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_NODE
            node_count += 1
        elif isinstance(event, yaml.AliasEvent):
            node_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = node_count - start_count
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            anchor_sizes[event.anchor] = MAX_NODES  # a self-reference expands without bound
            node_count += 1
        else:
            node_count += 1
        if len(open_collections) > MAX_DEPTH:
            raise ListError(f"nested more than {MAX_DEPTH} deep", get_line(event))
        if node_count > MAX_NODES:
            raise ListError(f"more than {MAX_NODES:,} values, counting aliases", get_line(event))


def _convert_yaml_error(error: yaml.YAMLError, text: str) -> ListError:
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        # A key without its colon is detected on the next line, so report the line of the key.
        if error.context_mark and "simple key" in str(error.context):
            mark = error.context_mark
        lines = text.split("\n")[max(0, mark.line - 1) : mark.line + 1]
        hints = [
            hint
            for substring, hint in _SYNTAX_HINTS.items()
            if any(substring in source_line for source_line in lines)
        ]
        return ListError(
            f"not YAML: {'; '.join([str(error.problem)[:200], *hints])}", mark.line + 1
        )
    line = text.encode().count(b"\n", 0, getattr(error, "position", 0)) + 1
    return ListError("not YAML: it contains a control character", line)
