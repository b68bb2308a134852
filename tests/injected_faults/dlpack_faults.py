"""Faults to inject into the reference's DLPack consumer and producer."""

from injected_faults.fault import InjectedFault


def create_fault(old_text, new_text, *rule_names):
    rule_ids = " ".join(f"tensor.dlpack-{name}" for name in rule_names)
    return InjectedFault("tensor/dlpack.py", old_text, new_text, rule_ids)


def replace_strides(expression, *rule_names):
    new_text = f"managed.sizes, managed.strides and tuple({expression}))"
    return create_fault("managed.sizes, managed.strides)", new_text, *rule_names)


def replace_sizes(expression, *rule_names):
    return create_fault("managed.sizes, managed.strides)", f"{expression}, None)", *rule_names)


def replace_dtype(expression, *rule_names):
    return create_fault("data, managed.dtype,", f"data, {expression},", *rule_names)


FAULTS = {
    "dlpack-rank-truncated": replace_sizes("managed.sizes[-8:]", "sizes"),
    "dlpack-strides-ignored": replace_sizes("managed.sizes", "strides", "values"),
    "dlpack-scalar-gets-a-dim": replace_sizes("managed.sizes or (1,)", "rank-zero"),
    "dlpack-sizes-in-32-bits": replace_sizes("tuple(s % 2**32 for s in managed.sizes)", "empty"),
    "dlpack-zero-stride-is-one": replace_strides(
        "stride or 1 for stride in managed.strides", "overlapping-strides"
    ),
    "dlpack-stride-sign-lost": replace_strides("map(abs, managed.strides)", "negative-strides"),
    "dlpack-null-strides-are-column-major": create_fault(
        "get_default_order(len(sizes))", "get_default_order(len(sizes))[::-1]", "null-strides"
    ),
    "dlpack-byte-offset-ignored": create_fault(" + managed.byte_offset", "", "byte-offset"),
    "dlpack-bfloat16-is-float16": replace_dtype(
        "(2, 16, 1) if managed.dtype[0] == 4 else managed.dtype", "dtypes"
    ),
    "dlpack-lanes-ignored": create_fault(
        "if managed.dtype not in",
        "managed.dtype = (*managed.dtype[:2], 1)\n    if managed.dtype not in",
        "unusual-dtypes",
    ),
    "dlpack-legacy-data-skips-a-byte": create_fault(
        "+ managed.byte_offset", "+ managed.byte_offset + (not managed.version)", "versions"
    ),
    "dlpack-major-version-unchecked": create_fault("major != VERSION[0]", "False", "major-version"),
    "dlpack-device-type-in-8-bits": create_fault(
        "managed.device != abi.CPU_DEVICE", "managed.device[0] % 256 != 1", "device"
    ),
    "dlpack-export-always-flagged-as-copy": create_fault(
        "(abi.IS_COPIED if copy else 0)", "abi.IS_COPIED", "flags", "export-copy"
    ),
    "dlpack-read-only-flag-dropped": create_fault(
        "bool(managed.flags & abi.READ_ONLY)", "False", "read-only-export"
    ),
    "dlpack-legacy-export-of-read-only": create_fault(
        "tensor.is_read_only and not version", "False", "read-only-export"
    ),
    "dlpack-import-copies": create_fault(
        "    return tensor\n", "    return tensor.copy()\n", "shared-memory"
    ),
    "dlpack-copy-ignored": create_fault("self.copy() if copy else self", "self", "export-copy"),
    "dlpack-always-versioned": create_fault(
        "max_version and max_version[0] >= 1", "True", "export-capsule"
    ),
    "dlpack-device-request-ignored": create_fault(
        " or dl_device not in (None, self.device)", "", "export-capsule"
    ),
    "dlpack-deleter-never-called": create_fault("self._managed.call_deleter()", "pass", "deleter"),
    "dlpack-deleter-called-at-import": create_fault(
        "DLPackTensor(owner, data,", "DLPackTensor(owner := None, data,", "deleter"
    ),
    "dlpack-capsule-not-renamed": create_fault(
        "managed.consume_capsule()", "pass", "deleter", "consumed-capsule"
    ),
    "dlpack-rejected-capsule-deleted-twice": create_fault(
        'raise TensorError(f"the device',
        'managed.call_deleter()\n        raise TensorError(f"the device',
        "deleter-after-rejection",
    ),
    "dlpack-rejected-capsule-leaks": create_fault(
        'raise TensorError(f"the dtype',
        'managed.consume_capsule()\n        raise TensorError(f"the dtype',
        "deleter-after-rejection",
    ),
    "dlpack-export-does-not-own": create_fault("(buffer, tensor)", "(buffer,)", "export-lifetime"),
    "dlpack-unconsumed-export-leaks": create_fault(
        "name, _DESTRUCTOR)", "name, None)", "export-lifetime"
    ),
    "dlpack-used-capsule-accepted": create_fault(
        "name = abi.get_capsule_name(capsule)",
        "name = abi.get_capsule_name(capsule)\n"
        "    name = {used: new for new, used in abi.USED_NAMES.items()}.get(name, name)\n"
        "    abi.set_capsule_name(capsule, next(new for new in abi.USED_NAMES if new == name))",
        "consumed-capsule",
    ),
}
