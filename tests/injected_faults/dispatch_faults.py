"""Faults to inject into the reference's registration and dispatch."""

from injected_faults.fault import InjectedFault

FAULTS = {
    "late-definition-unchecked": InjectedFault(
        "dispatch/dispatcher.py",
        "operator._kernels.copy()",
        "()",
        "dispatch.signature-is-checked",
    ),
    "oldest-kernel-wins": InjectedFault(
        "dispatch/dispatcher.py",
        "kernels[registration.key] = registration.kernel",
        "kernels.setdefault(registration.key, registration.kernel)",
        "dispatch.newest-kernel-wins",
    ),
    "release-pops-newest": InjectedFault(
        "dispatch/dispatcher.py",
        "kernels.remove(registration)",
        "kernels.remove([other for other in kernels if other.key == key][-1])",
        "dispatch.newest-kernel-wins dispatch.lifecycle-agrees",
    ),
    "release-pops-oldest": InjectedFault(
        "dispatch/dispatcher.py",
        "kernels.remove(registration)",
        "kernels.remove([other for other in kernels if other.key == key][0])",
        "dispatch.release-restores-previous",
    ),
    "last-kernel-outlives-release": InjectedFault(
        "dispatch/dispatcher.py",
        "kernels.remove(registration)",
        "len(kernels) > 1 and kernels.remove(registration)",
        "dispatch.newest-kernel-wins",
    ),
    "definition-outlives-release": InjectedFault(
        "dispatch/dispatcher.py",
        "lambda: self._operators.pop(name)",
        "lambda: None",
        "dispatch.released-operator-is-gone dispatch.legacy-registration",
    ),
    "definition-drops-early-kernels": InjectedFault(
        "dispatch/dispatcher.py",
        "self._operators[name] = operator",
        "self._operators[name] = operator; operator._kernels = self._kernels[name] = []",
        "dispatch.order-does-not-matter",
    ),
    "names-ignore-case": InjectedFault(
        "dispatch/dispatcher.py",
        "in self._kernels + self._dispatcher._fallbacks:",
        "in (self._dispatcher._kernels.get(self._name.lower()) or self._kernels)"
        " + self._dispatcher._fallbacks:",
        "dispatch.operators-are-independent",
    ),
    "one-argument-too-many-allowed": InjectedFault(
        "dispatch/dispatcher.py",
        "        if len(schema.arguments) > MAX_ARGUMENTS:",
        "        if len(schema.arguments) > MAX_ARGUMENTS + 1:",
        "dispatch.refusal-leaves-nothing",
    ),
    "rejected-fallback-replaces": InjectedFault(
        "dispatch/dispatcher.py",
        "intersection(registration.fallback_keys):",
        "intersection(registration.fallback_keys):\n"
        "                self._fallbacks.append(registration)",
        "dispatch.refusal-leaves-nothing",
    ),
    "explicit-before-non-functional": InjectedFault(
        "dispatch/table.py",
        '    (NON_FUNCTIONAL, "explicit"),\n    (EXPLICIT, "explicit"),',
        '    (EXPLICIT, "explicit"),\n    (NON_FUNCTIONAL, "explicit"),',
        "dispatch.kernel-choice",
    ),
    "never-ambiguous": InjectedFault(
        "dispatch/table.py",
        'key == "AutogradOther" and not',
        'key == "" and not',
        "dispatch.kernel-choice dispatch.table-explains-choice",
    ),
    "implicit-hides-sparse": InjectedFault(
        "dispatch/table.py",
        "if backend not in kernels or",
        "if True or",
        "dispatch.own-kernel-is-not-bypassed",
    ),
    "xla-is-not-functional": InjectedFault(
        "keys.py", '{"XLA", "Lazy"}', '{"Lazy"}', "dispatch.key-priority"
    ),
    "devices-out-of-order": InjectedFault(
        "keys.py", '"XLA", "MPS"', '"MPS", "XLA"', "dispatch.key-priority"
    ),
    "private-use-above-meta": InjectedFault(
        "keys.py",
        '"PrivateUse1", "Meta"',
        '"Meta", "PrivateUse1"',
        "dispatch.key-priority dispatch.keys-come-from-tensors",
    ),
    "private-use-below-lazy": InjectedFault(
        "keys.py", '"Lazy", "PrivateUse1"', '"PrivateUse1", "Lazy"', "dispatch.key-priority"
    ),
    "private-use-is-functional": InjectedFault(
        "keys.py",
        '{"XLA", "Lazy"}',
        '{"XLA", "Lazy", "PrivateUse1"}',
        "dispatch.kernel-choice dispatch.table-explains-choice",
    ),
    "autograd-alias-omits-private-use": InjectedFault(
        "dispatch/table.py",
        "if AUTOGRAD in kernels:",
        'if AUTOGRAD in kernels and key != "AutogradPrivateUse1":',
        "dispatch.kernel-choice dispatch.redispatch-and-fallthrough",
    ),
    "private-use-has-autograd-other": InjectedFault(
        "keys.py",
        'if device_bit else "Other"',
        'if device_bit and key != "PrivateUse1" else "Other"',
        "dispatch.kernel-choice",
    ),
    "private-use-fallback-ignored": InjectedFault(
        "dispatch/table.py",
        "if key in fallbacks:",
        'if key in fallbacks and key != "PrivateUse1":',
        "dispatch.fallbacks",
    ),
    "private-use-autograd-fallback-ignored": InjectedFault(
        "dispatch/table.py",
        "if key in fallbacks:",
        'if key in fallbacks and key != "AutogradPrivateUse1":',
        "dispatch.fallbacks",
    ),
    "only-first-tensor-of-list": InjectedFault(
        "dispatch/binding.py",
        "tensor in value:",
        "tensor in value[:1]:",
        "dispatch.keys-come-from-tensors",
    ),
    "optional-tensors-ignored": InjectedFault(
        "dispatch/binding.py", ".required.name ==", ".name ==", "dispatch.keys-come-from-tensors"
    ),
    "fallthrough-leaves-autograd": InjectedFault(
        "dispatch/dispatcher.py",
        "            if skip_autograd and key in AUTOGRAD_KEYS:",
        "            if remaining_keys != keys and key in AUTOGRAD_KEYS:",
        "dispatch.redispatch-and-fallthrough",
    ),
    "fallback-precedes-composite": InjectedFault(
        "dispatch/table.py",
        "if alias in kernels and (",
        "if alias in kernels and key not in fallbacks and (",
        "dispatch.fallbacks",
    ),
    "fallback-outlives-release": InjectedFault(
        "dispatch/dispatcher.py",
        "self._fallbacks.remove(registration)",
        "None",
        "dispatch.fallbacks",
    ),
    "default-overrides-keyword": InjectedFault(
        "dispatch/binding.py",
        "        if value is UNSET:",
        "        value = argument.default if value is None and argument.has_default else value\n"
        "        value = argument.default if value == 0 and argument.has_default else value\n"
        "        if value is UNSET:",
        "dispatch.values-arrive-and-return",
    ),
    "number-not-repeated-for-sized-list": InjectedFault(
        "dispatch/binding.py",
        "value)] * type_.size",
        "value)]",
        "dispatch.values-arrive-and-return",
    ),
    "last-argument-not-allowed": InjectedFault(
        "dispatch/dispatcher.py",
        "> MAX_ARGUMENTS:",
        ">= MAX_ARGUMENTS:",
        "dispatch.refusal-leaves-nothing",
    ),
    "lists-rotated": InjectedFault(
        "dispatch/binding.py",
        "for item in value]",
        "for item in value][1:] + list(value[:1])",
        "dispatch.boxed-call-carries-values dispatch.legacy-results",
    ),
    "lists-truncated": InjectedFault(
        "dispatch/binding.py",
        "for item in value]",
        "for item in value[:2]]",
        "dispatch.values-arrive-and-return dispatch.legacy-arguments",
    ),
    "boxed-kernel-gets-a-copy": InjectedFault(
        "dispatch/kernels.py",
        "function.function(operator, keys, stack)",
        "function.function(operator, keys, list(stack))",
        "dispatch.boxed-kernel-carries-values",
    ),
    "unknown-keywords-ignored": InjectedFault(
        "dispatch/binding.py", "if unused_keywords:", "if False:", "dispatch.bad-call-is-refused"
    ),
    "integers-unbounded": InjectedFault(
        "dispatch/binding.py", " and -(2**63) <= value < 2**63", "", "dispatch.bad-call-is-refused"
    ),
    "redispatch-drops-keywords": InjectedFault(
        "dispatch/dispatcher.py",
        "arguments, keywords)\n        self.call_boxed(stack, keys)",
        "arguments, {})\n        self.call_boxed(stack, keys)",
        "dispatch.call-examples",
    ),
    "results-unchecked": InjectedFault(
        "dispatch/dispatcher.py",
        "convert_stack(schema, stack, results=True)",
        "pass",
        "dispatch.wrong-results-are-refused",
    ),
    "legacy-is-cpu-only-and-silent": InjectedFault(
        "dispatch/registrar.py",
        "        if self._dispatcher.dialect.legacy_warns:",
        '        Registrar.kernel.__defaults__ = ("CPU",)\n        if False:',
        "dispatch.legacy-chain-is-catch-all dispatch.legacy-warns",
    ),
    "rejected-chain-is-not-undone": InjectedFault(
        "dispatch/registrar.py",
        "if not self._entered:",
        "if False:",
        "dispatch.legacy-chain-is-catch-all",
    ),
    "fallback-comes-first": InjectedFault(
        "dispatch/kernel_table.py",
        "(operator, key), self._kernels.get((operator, None))",
        "(operator, None), self._kernels.get((operator, key))",
        "dispatch.exact-key-before-fallback dispatch.kernel-key-lookup-agrees "
        "dispatch.kernel-list-lookup-agrees",
    ),
    "key-by-first-tensor": InjectedFault(
        "dispatch/kernel_table.py",
        "self._kernels.get((operator, key),",
        "self._kernels.get((operator, key[:1]),",
        "dispatch.near-miss-is-missing",
    ),
    "repeat-within-batch": InjectedFault(
        "dispatch/kernel_table.py",
        "(operator, key) in added or ",
        "",
        "dispatch.repeated-kernel-key-is-refused",
    ),
    "full-table-drops-kernels": InjectedFault(
        "dispatch/kernel_table.py",
        'raise RegistrationError(f"the table is full: it has {self._slots} slots")',
        "return",
        "dispatch.full-table-loses-nothing",
    ),
}
