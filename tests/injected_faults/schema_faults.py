"""Faults to inject into the reference's schema parsing, formatting, inference and matching."""

from injected_faults.fault import InjectedFault

FAULTS = {
    "star-is-ignored": InjectedFault(
        "schema/parser.py",
        "keyword_only = True",
        "keyword_only = False",
        "schema.parse-agrees schema.parse-examples schema.pytorch-corpus",
    ),
    "after-sets-ignored": InjectedFault(
        "schema/parser.py",
        "Alias(before, after, write)",
        "Alias(before, before, write)",
        "schema.parse-agrees",
    ),
    "sized-default-not-repeated": InjectedFault(
        "schema/parser.py",
        "(value,) * type_.size",
        "(value,) * min(type_.size, 3)",
        "schema.parse-agrees",
    ),
    "integers-go-through-float": InjectedFault(
        "schema/literals.py",
        "            return integer",
        "            return int(float(integer))",
        "schema.parse-agrees",
    ),
    "size-wraps": InjectedFault(
        "schema/parser.py",
        "self.parse_alias(), size)",
        "self.parse_alias(), size % 2**32)",
        "schema.accepted-means-as-written",
    ),
    "single-tuple-not-parenthesized": InjectedFault(
        "schema/model.py", ' or results_text.startswith("(")', "", "schema.print-parses-back"
    ),
    "floats-printed-rounded": InjectedFault(
        "schema/literals.py",
        "    return repr(value)\n",
        "    return repr(round(value, 12) if isinstance(value, float) else value)\n",
        "schema.print-parses-back",
    ),
    "backslash-not-escaped": InjectedFault(
        "schema/literals.py",
        'if char != "\'"',
        'if char not in "\'\\\\"',
        "schema.print-parses-back",
    ),
    "read-only-element-alias-dropped": InjectedFault(
        "schema/model.py",
        '        text = f"{_format_type(type_.parts[0])}[',
        "        text = f\"{_format_type(type_.parts[0]).replace('(b)', '')}[",
        "schema.print-keeps-annotations",
    ),
    "double-optional-kept": InjectedFault(
        "schema/parser.py",
        'if type_.name != "Optional":',
        "if True:",
        "schema.spelling-does-not-matter",
    ),
    "tab-is-a-token": InjectedFault(
        "schema/parser.py", '| \\S"""', '| [^ \\r\\n]"""', "schema.spelling-does-not-matter"
    ),
    "trailing-text-allowed": InjectedFault(
        "schema/parser.py",
        "if self.tokens[self.index] != _END_TOKEN:",
        "if False:",
        "schema.malformed-is-refused",
    ),
    "largest-integer-off-by-one": InjectedFault(
        "schema/literals.py",
        "(2**63), 2**63)",
        "(2**63), 2**63 + 1)",
        "schema.malformed-is-refused",
    ),
    "default-with-ellipsis-allowed": InjectedFault(
        "schema/model.py", "if self.variadic_arguments:", "if False:", "schema.malformed-is-refused"
    ),
    "unknown-types-are-type-variables": InjectedFault(
        "schema/parser.py",
        "name[0].islower() and self.allow_type_variables:",
        "name[0].islower():",
        "schema.unknown-type-is-refused dispatch.unknown-type-is-refused",
    ),
    "nested-unknown-types-are-type-variables": InjectedFault(
        "schema/parser.py",
        "and self.allow_type_variables:",
        "and (self.allow_type_variables or depth):",
        "schema.unknown-type-is-refused dispatch.unknown-type-is-refused",
    ),
    "similar-namespaces-have-type-variables": InjectedFault(
        "schema/parser.py",
        '("aten::", "prim::")',
        '("aten", "prim")',
        "schema.unknown-type-is-refused",
    ),
    "definition-allows-type-variables": InjectedFault(
        "dispatch/registrar.py",
        "parse_schema(schema, False)",
        "parse_schema(schema)",
        "dispatch.unknown-type-is-refused",
    ),
    "column-from-zero": InjectedFault(
        "errors.py",
        'text.rfind("\\n", 0, offset)',
        'text.rfind("\\n", 0, offset) - 1',
        "schema.error-points-at-mistake",
    ),
    "no-limits": InjectedFault(
        "schema/parser.py",
        "MAX_LENGTH = 100_000\nMAX_NESTING = 64",
        "MAX_LENGTH = MAX_NESTING = 10**9",
        "schema.rubbish-is-survived",
    ),
    "inference-drops-star": InjectedFault(
        "schema/inference.py",
        "kind is parameter.KEYWORD_ONLY",
        "kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty",
        "schema.inference-follows-annotations",
    ),
    "inference-drops-mutation": InjectedFault(
        "schema/inference.py",
        "if is_mutated:",
        'if is_mutated and type_.name != "Optional":',
        "schema.inference-follows-annotations",
    ),
    "positions-from-zero": InjectedFault(
        "schema/matching.py",
        "strict=True), 1)",
        "strict=True))",
        "schema.match-names-the-difference",
    ),
    "element-types-not-compared": InjectedFault(
        "schema/matching.py",
        "else tuple(parts)",
        "else len(parts)",
        "schema.match-names-the-difference",
    ),
    "union-order-matters": InjectedFault(
        "schema/matching.py", "frozenset(parts) if", "tuple(parts) if", "schema.match-examples"
    ),
    "return-types-not-compared": InjectedFault(
        "schema/matching.py",
        'or _compare_types("return type", declared.results, kernel.results, result_int_types)',
        "",
        "dispatch.signature-is-checked dispatch.legacy-mismatches",
    ),
    "return-count-first": InjectedFault(
        "schema/matching.py",
        '        _compare_counts("argument count",',
        '        _compare_counts("return count", declared.results, kernel.results)\n'
        '        or _compare_counts("argument count",',
        "schema.match-agrees",
    ),
}
