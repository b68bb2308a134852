"""Races and deadlocks to inject into the reference. None changes a single-threaded outcome."""

from injected_faults.fault import InjectedFault

ATOMIC = "dispatch.concurrent-steps-are-atomic"
HANDLES = "dispatch.concurrent-handles"
COLLECTION = "dispatch.concurrent-collection"
STRESS = "dispatch.concurrent-stress"
_APPEND = "            kernels.append(registration)\n"
_REMOVE = "        return lambda: kernels.remove(registration)\n"
_SNAPSHOT = "        kernels, fallbacks = self._take_snapshot()\n        # A definition"


def _define_fault(old_text, new_text, *rules):
    return InjectedFault("dispatch/dispatcher.py", old_text, new_text, " ".join(rules))


def _define_function_fault(old_text, new_text, *rules):
    return InjectedFault("dispatch/function_registry.py", old_text, new_text, " ".join(rules))


def _format_undo(*lines):
    body = "".join(f"            {line}\n" for line in lines)
    return f"        def undo():\n{body}        return undo\n"


FAULTS = {
    "definition-without-lock": _define_fault(
        "with self._lock:\n            if existing", "if True:\n            if existing", ATOMIC
    ),
    "registration-loses-update": _define_fault(
        _APPEND,
        "            updated = [*kernels, registration]\n            kernels[:] = updated\n",
        ATOMIC,
        COLLECTION,
    ),
    "release-loses-update": _define_fault(
        _REMOVE,
        _format_undo(
            "remaining = [other for other in kernels.copy() if other is not registration]",
            "kernels[:] = remaining",
        ),
        ATOMIC,
        COLLECTION,
        STRESS,
    ),
    "override-is-not-atomic": _define_fault(
        _APPEND,
        "            previous = kernels.copy()\n"
        "            kernels.clear()\n"
        "            kernels.extend([*previous, registration])\n",
        ATOMIC,
        HANDLES,
    ),
    "cache-is-stale": _define_fault(
        _SNAPSHOT,
        "        cache = vars(dispatcher).setdefault('cache', {})\n"
        "        if cache.get(self, (None,))[0] != self._kernels + dispatcher._fallbacks:\n"
        "            snapshot = self._take_snapshot()\n"
        "            cache[self] = self._kernels + dispatcher._fallbacks, snapshot\n"
        "        kernels, fallbacks = cache[self][1]\n"
        "        # A definition",
        ATOMIC,
        HANDLES,
        COLLECTION,
    ),
    "release-is-skipped-during-a-change": _define_fault(
        _REMOVE,
        _format_undo("if not self._lock._is_owned():", "    kernels.remove(registration)"),
        COLLECTION,
    ),
}

DEADLOCKS = {
    "locks-in-opposite-order": _define_fault(
        _APPEND + _REMOVE,
        "            with vars(self).setdefault('table_lock', RLock()):\n"
        f"    {_APPEND}"
        + _format_undo("with self.table_lock, self._lock:", "    kernels.remove(registration)"),
        ATOMIC,
    ),
    "lock-is-not-reentrant": _define_fault(
        _APPEND + _REMOVE,
        "            with vars(self).setdefault('table_lock', __import__('threading').Lock()):\n"
        f"    {_APPEND}"
        + _format_undo("with self.table_lock:", "    kernels.remove(registration)"),
        COLLECTION,
    ),
}
"""These hang, so they need a worker process and a short timeout."""

FUNCTION_FAULTS = {
    "function-registered-without-lock": _define_function_fault(
        "with self._lock:\n            if key not in self._stacks or",
        "if True:\n            if key not in self._stacks or",
        ATOMIC,
    ),
    "function-override-is-not-atomic": _define_function_fault(
        "        self._stacks[key] = (*overridden, function)",
        "        self._stacks.pop(key, None)\n        self._stacks[key] = (*overridden, function)",
        ATOMIC,
    ),
    "function-table-loses-update": _define_function_fault(
        "        with self._lock:\n            if key not in self._stacks:\n"
        '                raise RegistrationError(f"{name!r} cannot be removed',
        "        stacks = dict(self._stacks)\n"
        "        with self._lock:\n            self._stacks = stacks\n"
        "            if key not in self._stacks:\n"
        '                raise RegistrationError(f"{name!r} cannot be removed',
        ATOMIC,
    ),
    "function-listing-without-lock": _define_function_fault(
        "with self._lock:\n            return [name", "if True:\n            return [name", ATOMIC
    ),
}
"""These need a target that has only the methods of a function registry."""
