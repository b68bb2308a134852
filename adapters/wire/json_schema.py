"""The protocol's JSON Schema, generated from the types of the contracts."""

from typing import Any

import msgspec

from opconform.adapters.wire.messages import (
    OUTCOMES,
    PROTOCOL_VERSION,
    get_answer_type,
    get_wire_methods,
)


def build_protocol_schema() -> dict[str, Any]:
    methods = get_wire_methods().values()
    types = [
        annotation
        for method in methods
        for annotation in (
            *method.parameters.values(),
            method.variadic_type,
            get_answer_type(method),
        )
    ]
    type_schemas, definitions = msgspec.json.schema_components(types)
    schemas, requests = iter(type_schemas), []
    for method in methods:
        fixed_schemas = [{"title": name, **next(schemas)} for name in method.parameters]
        variadic_schema, answer_schema = next(schemas), next(schemas)
        arguments = {
            "type": "array",
            "minItems": len(fixed_schemas),
            "items": variadic_schema if method.variadic_type else False,
        }
        definitions[f"{method.name}.answer"] = answer_schema
        definitions[f"{method.name}.request"] = {
            "description": method.description,
            "type": "object",
            "required": ["id", "method", "arguments"],
            "properties": {
                "id": {"type": "integer"},
                "method": {"const": method.name},
                "arguments": arguments | ({"prefixItems": fixed_schemas} if fixed_schemas else {}),
            },
        }
        requests.append({"$ref": f"#/$defs/{method.name}.request"})
    definitions["request"] = {"oneOf": requests}
    definitions["reply"] = {
        "type": "object",
        "required": ["id"],
        "oneOf": [{"required": [name]} for name in ("answer", *OUTCOMES)],
        "additionalProperties": False,
        "properties": {
            "id": {"type": "integer"},
            "answer": {"description": "For a method M, as M.answer has it."},
            **{name: {"type": "string", "description": text} for name, text in OUTCOMES.items()},
            "deprecated": {"type": "boolean", "description": "The runtime gave such a warning."},
        },
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A line of opconform's wire protocol {PROTOCOL_VERSION}",
        "anyOf": [{"$ref": "#/$defs/request"}, {"$ref": "#/$defs/reply"}],
        "$defs": definitions,
    }
