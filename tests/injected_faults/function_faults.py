"""Faults to inject into the reference's function registry."""

from injected_faults.fault import InjectedFault

_KEY = "return namespace, name.lower() if self.dialect.names_ignore_case else name"
_CALL = "        return function(*arguments)"
_LOOKUP = "stack = self._stacks.get(self._make_key(name, namespace))"


def _define_fault(old_text, new_text, caught_by):
    return InjectedFault("dispatch/function_registry.py", old_text, new_text, caught_by)


def _define_argument_fault(expression):
    """Return a fault that passes `expression` of `value` instead of each argument."""
    new_text = f"        return function(*[{expression} for value in arguments])"
    return _define_fault(_CALL, new_text, "dispatch.values-arrive-and-return")


FAULTS = {
    "function-name-ends-at-nul": _define_fault(
        _KEY, "return namespace, name.partition('\\0')[0]", "dispatch.lookup-is-exact"
    ),
    "function-name-truncated": _define_fault(
        _KEY, "return namespace, name[:1024]", "dispatch.lookup-is-exact"
    ),
    "function-name-loses-non-ascii": _define_fault(
        _KEY,
        "return namespace, name.encode('ascii', 'replace').decode()",
        "dispatch.lookup-is-exact dispatch.listing-is-exact",
    ),
    "function-lookup-sees-attributes": _define_fault(
        "return stack[-1] if stack else None",
        "return stack[-1] if stack else getattr(self, name, None)",
        "dispatch.lookup-is-exact",
    ),
    "function-lookup-inserts-name": _define_fault(
        _LOOKUP,
        "stack = self._stacks.setdefault(self._make_key(name, namespace), ())",
        "dispatch.listing-is-exact",
    ),
    "function-dotted-name-listed-twice": _define_fault(
        "for owner, name in self._stacks if",
        "for owner, name in self._stacks for _ in range(1 + ('.' in name)) if",
        "dispatch.listing-is-exact",
    ),
    "function-namespace-joined": _define_fault(
        _KEY,
        "return (*f'{namespace}.{name}'.split('.', 1),)",
        "dispatch.namespaces-are-separate",
    ),
    "function-namespace-listed-by-prefix": _define_fault(
        "if owner == namespace]",
        "if owner.startswith(namespace)]",
        "dispatch.namespaces-are-separate",
    ),
    "function-error-swallowed": _define_fault(
        _CALL,
        f"        with __import__('contextlib').suppress(Exception):\n    {_CALL}",
        "dispatch.errors-reach-the-caller",
    ),
    "function-error-is-stale": _define_fault(
        _CALL,
        f"        try:\n    {_CALL}\n        except Exception as error:\n"
        "            raise vars(self).setdefault('last_error', error)",
        "dispatch.errors-reach-the-caller",
    ),
    "function-handle-is-a-name": _define_fault(
        "return stack[-1] if stack else None",
        "key = self._make_key(name, namespace)\n"
        "        return (lambda *values: self._stacks[key][-1](*values)) if stack else None",
        "dispatch.held-handle-is-safe",
    ),
}

SHARED_RULE_FAULTS = {
    "function-override-ignored": _define_fault(
        'not registered")\n            self._push_function(key, function)',
        'not registered")',
        "dispatch.newest-kernel-wins dispatch.lifecycle-agrees",
    ),
    "function-call-cached": _define_fault(
        "if (function := self.find(name, namespace)) is None:",
        "cache = vars(self).setdefault('cache', {})\n"
        "        function = cache[name] = cache.get(name) or self.find(name, namespace)\n"
        "        if function is None:",
        "dispatch.released-operator-is-gone dispatch.newest-kernel-wins",
    ),
    "function-removal-by-prefix": _define_fault(
        "                del self._stacks[key]",
        "                for other in [*self._stacks]:\n"
        "                    if other[1].startswith(name):\n"
        "                        del self._stacks[other]",
        "dispatch.operators-are-independent",
    ),
    "function-names-ignore-case": _define_fault(
        _KEY, "return namespace, name.lower()", "dispatch.operators-are-independent"
    ),
    "function-rejected-after-replacing": _define_fault(
        'raise RegistrationError(f"{name!r} is already registered")',
        "self._push_function(key, function)\n                raise RegistrationError(name)",
        "dispatch.refusal-leaves-nothing",
    ),
    "function-integer-as-double": _define_argument_fault(
        "int(float(value)) if type(value) is int else value"
    ),
    "function-bool-as-integer": _define_argument_fault(
        "int(value) if type(value) is bool else value"
    ),
    "function-zero-loses-sign": _define_argument_fault(
        "value + 0.0 if type(value) is float else value"
    ),
    "function-string-ends-at-nul": _define_argument_fault(
        "value.partition('\\0')[0] if type(value) is str else value"
    ),
    "function-empty-list-as-none": _define_argument_fault("None if value == [] else value"),
}
"""Faults that a dispatcher's rules detect on a target that has only the function methods."""
