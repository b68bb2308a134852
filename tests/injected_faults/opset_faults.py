"""Faults to inject into the reference's opset resolution."""

from injected_faults.fault import InjectedFault

FAULTS = {
    "exact-opset-is-excluded": InjectedFault(
        "opset/schemas.py",
        "newest < since <= opset",
        "newest < since < opset",
        "opset.newest-not-above-request opset.built-in-examples opset.registry-examples "
        "opset.built-ins-resolve-alike",
    ),
    "last-registered-wins": InjectedFault(
        "opset/schemas.py",
        "newest < since <= opset",
        "since <= opset",
        "opset.newest-not-above-request",
    ),
    "future-opsets-accepted": InjectedFault(
        "opset/schemas.py",
        "and not self.dialect.accepts_future_opsets",
        "and False",
        "opset.device-copy-examples opset.imports-agree",
    ),
    "future-opsets-rejected": InjectedFault(
        "opset/schemas.py",
        " and not self.dialect.accepts_future_opsets",
        "",
        "opset.built-ins-resolve-alike",
        opset_dialect={"accepts_future_opsets": True},
    ),
    "domain-case-is-folded": InjectedFault(
        "opset/schemas.py",
        "setdefault((schema.domain,",
        "setdefault((schema.domain.lower(),",
        "opset.domains-do-not-leak",
    ),
    "repeated-schema-replaces": InjectedFault(
        "opset/schemas.py",
        "if schema.since in versions:",
        "if False:",
        "opset.repeated-schema-is-refused opset.built-in-is-not-replaced",
    ),
    "second-opset-replaces": InjectedFault(
        "opset/schemas.py", "if domain in self._opsets:", "if False:", "opset.registry-agrees"
    ),
    "schema-past-top-accepted": InjectedFault(
        "opset/schemas.py", "1 <= since <= top", "1 <= since", "opset.registry-agrees"
    ),
    "registry-has-no-top": InjectedFault(
        "opset/schemas.py",
        "if opset > top:",
        "if opset > top + 1:",
        "opset.deltas-inherit-until-a-gap",
    ),
    "gap-of-one-is-bridged": InjectedFault(
        "opset/schemas.py", "opset <= top", "opset <= top + 1", "opset.deltas-inherit-until-a-gap"
    ),
    "version-1-is-not-special": InjectedFault(
        "opset/schemas.py", "max(baseline, 1)", "baseline", "opset.layering-agrees"
    ),
    "any-domain-bridges": InjectedFault(
        "opset/schemas.py",
        "baseline, top, _ = self._opsets.get(domain, _NO_OPSET)",
        "baseline, top, _ = next(reversed(self._opsets.values()), _NO_OPSET)",
        "opset.layered-domains-do-not-leak",
    ),
    "registries-not-searched-again": InjectedFault(
        "opset/manager.py", "pending += searched", "pass", "opset.deltas-inherit-until-a-gap"
    ),
    "deltas-inherit-nothing": InjectedFault(
        "opset/manager.py",
        "current_opset)) < current_opset:",
        "current_opset)) < 0:",
        "opset.layering-examples opset.deltas-inherit-until-a-gap",
    ),
    "tie-dialect-ignored": InjectedFault(
        "opset/manager.py",
        "if not table.dialect.newest_registry_wins:",
        "if False:",
        "opset.layering-agrees",
        opset_dialect={"newest_registry_wins": False},
    ),
    "delta-does-not-extend": InjectedFault(
        "opset/manager.py", "min(opset, newest) if", "opset if", "opset.deltas-extend-built-ins"
    ),
    "delta-hides-built-ins": InjectedFault(
        "opset/manager.py", "min(opset, newest) if", "working if", "opset.deltas-extend-built-ins"
    ),
    "last-import-wins": InjectedFault(
        "opset/imports.py",
        " and (opset is None or version > opset)",
        "",
        "opset.import-order-does-not-matter opset.imports-agree",
    ),
    "alias-not-known-to-nodes": InjectedFault(
        "opset/imports.py", "domain = canonicalize_domain(domain)", "pass", "opset.imports-agree"
    ),
    "huge-opset-accepted": InjectedFault(
        "opset/imports.py",
        "<= version <= MAX_OPSET",
        "<= version",
        "opset.imports-agree",
        opset_dialect={"accepts_future_opsets": True},
    ),
    "deprecated-is-bound": InjectedFault(
        "opset/imports.py", "if schema.deprecated and", "if False and", "opset.imports-agree"
    ),
    "last-version-not-served": InjectedFault(
        "opset/ranges.py",
        "(first if last is None else last)",
        "(first if last is None else last - 1)",
        "opset.covering-kernel-is-chosen opset.conflicting-kernels-are-refused",
    ),
    "first-kernel-is-chosen": InjectedFault(
        "opset/kernels.py",
        "if (\n                serves_version(kernel, schema.since)",
        "if (\n                kernel[0] <= schema.since",
        "opset.kernel-order-does-not-matter opset.covering-kernel-is-chosen",
    ),
    "conflict-in-one-order": InjectedFault(
        "opset/ranges.py",
        "(serves_version(left, right[0]) or serves_version(right, left[0]))",
        "serves_version(right, left[0])",
        "opset.conflicting-kernels-are-refused",
    ),
    "only-last-conflicts": InjectedFault(
        "opset/kernels.py",
        "other in registered:",
        "other in registered[-1:]:",
        "opset.conflicting-kernels-are-refused",
    ),
    "only-first-type-matches": InjectedFault(
        "opset/kernels.py",
        "not in supported_types",
        "not in supported_types[:1]",
        "opset.covering-kernel-is-chosen",
    ),
    "types-are-not-matched": InjectedFault(
        "opset/kernels.py",
        "and types[name] not in supported_types",
        "and False",
        "opset.covering-kernel-is-chosen",
    ),
    "open-kernel-is-lost": InjectedFault(
        "opset/kernels.py",
        "registered.append(kernel)",
        "registered += [kernel] if last or not registered else []",
        "opset.operator-keeps-loading",
    ),
    "kernel-is-stored-twice": InjectedFault(
        "opset/kernels.py",
        "registered.append(kernel)",
        "registered += [kernel] * 2",
        "opset.no-kernels-conflict",
    ),
    "open-kernel-starts-late": InjectedFault(
        "opset/kernels.py",
        "registered.append(kernel)",
        "registered.append((first + (not last), *kernel[1:]))",
        "opset.no-kernel-is-unreachable",
    ),
}
