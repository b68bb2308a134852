"""Faults to inject into the reference's allowlists and operator lists."""

from injected_faults.fault import InjectedFault

FAULTS = {
    "substring-is-an-entry": InjectedFault(
        "allowlist.py",
        'in allowlist.split(";")',
        "in allowlist",
        "allowlist.contains allowlist.contains-schema allowlist.keeps-operator "
        "allowlist.keeps-class allowlist.has-feature",
    ),
    "entries-are-trimmed": InjectedFault(
        "allowlist.py",
        'allowlist.split(";")',
        'map(str.strip, allowlist.split(";"))',
        "allowlist.contains",
    ),
    "last-entry-is-lost": InjectedFault(
        "allowlist.py",
        'allowlist.split(";")',
        'allowlist.split(";")[:-1]',
        "allowlist.list-survives-the-build allowlist.keeps-schema",
    ),
    "name-ends-at-last-parenthesis": InjectedFault(
        "allowlist.py",
        "(allowlist, schema.partition",
        "(allowlist, schema.rpartition",
        "allowlist.contains-schema",
    ),
    "names-are-exact": InjectedFault(
        "allowlist.py", 'name.partition(".")[0]', "name", "allowlist.name-admits-overloads"
    ),
    "empty-list-is-no-list": InjectedFault(
        "allowlist.py", "allowlist is None", "not allowlist", "allowlist.keeps-operator"
    ),
    "schemas-are-not-forced": InjectedFault(
        "allowlist.py",
        "self.forces_schemas or ",
        "",
        "allowlist.keeps-schema allowlist.only-listed-can-be-called",
    ),
    "classes-use-operator-list": InjectedFault(
        "allowlist.py",
        "contains(self.classes, name)",
        'contains(f"{self.classes};{self.operators}", name)',
        "allowlist.keeps-class",
    ),
    "keys-need-listing": InjectedFault(
        "allowlist.py", "        return True", '        return key != "Meta"', "allowlist.keeps-key"
    ),
    "tracing-obeys-the-list": InjectedFault(
        "allowlist.py", "self.tracing or ", "", "allowlist.has-feature allowlist.require-feature"
    ),
    "every-build-traces": InjectedFault(
        "allowlist.py", "self.tracing and trace", "trace", "allowlist.require-feature"
    ),
    "unlisted-kernel-is-kept": InjectedFault(
        "dispatch/dispatcher.py",
        "self._build.keeps_operator(name) and ",
        "",
        "allowlist.only-listed-can-be-called",
    ),
    "opset-reaches-the-next": InjectedFault(
        "oplists/reduced_config.py",
        "first <= opset",
        "first - 1 <= opset",
        "allowlist.config-entry-stays-in-its-opset",
    ),
    "long-list-is-truncated": InjectedFault(
        "allowlist.py", 'split(";")', 'split(";")[:256]', "allowlist.contains"
    ),
    "tracing-keeps-operators": InjectedFault(
        "allowlist.py",
        "allowlist is None",
        "self.tracing or allowlist is None",
        "allowlist.keeps-operator",
    ),
    "types-are-ignored": InjectedFault(
        "oplists/reduced_config.py",
        "input_type is None or",
        "True or",
        "allowlist.config-types-restrict",
    ),
    "last-types-win": InjectedFault(
        "oplists/reduced_config.py",
        "for config_entry in config_entries\n        )",
        "for config_entry in config_entries[-1:]\n        )",
        "allowlist.config-entry-removes-nothing",
    ),
    "empty-config-keeps-all": InjectedFault(
        "oplists/reduced_config.py",
        "self.empty_means_all and not",
        "not",
        "allowlist.config-examples",
    ),
    "shape-integers-not-kept": InjectedFault(
        "oplists/reduced_config.py",
        "if is_always_kept(domain, operator, slot, type_)",
        "if False",
        "allowlist.config-types-agree",
    ),
    "unknown-keys-ignored": InjectedFault(
        "oplists/selected_operators.py",
        '"the list", _LIST_KEYS)',
        '"the list")',
        "allowlist.selection-examples",
    ),
    "overload-flag-ignored": InjectedFault(
        "oplists/selected_operators.py",
        " and self.operators[base_name].include_all_overloads",
        "",
        "allowlist.selection-is-union-of-entries",
    ),
}
