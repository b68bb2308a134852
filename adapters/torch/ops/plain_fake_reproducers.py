"""Reproducers without helpers, for a fake kernel that misdescribes the real one."""

from opconform.adapters.torch.ops.plain_script import NotExpressibleError, PlainScript
from opconform.conformance.ops.buffers import build_inputs, execute_cached
from opconform.conformance.ops.contract import OutputValue
from opconform.conformance.ops.rules import fake as fake_rule
from opconform.conformance.ops.specialization import find_needless_specialization
from opconform.fuzz.operators.calls import Call, Slot


def write_shape_check(call: Call, script: PlainScript) -> None:
    """Write an opcheck of `call`. Unlike `==`, it accepts a size that depends on the data."""
    script.define_tensors(call)
    script.add_rejectable(script.format_call(call))
    script.add_lines(script.format_opcheck(call, "test_faketensor"))
    script.error_pattern = r"OpCheckError: .*Shapes .* are not equal"


def write_fake(call: Call, script: PlainScript) -> None:
    """Run `call` on real and on fake tensors, and compare the attribute that has failed."""
    backend, what = script.backend, script.failure.what
    if what == fake_rule.SPECIALIZATION:
        _write_specialization(call, script)
        return
    real = execute_cached(backend, call)
    if real.resized:
        raise NotExpressibleError
    script.define_tensors(call)
    is_symbolic = what == fake_rule.SYMBOLIC
    fake = backend.execute_fake(call, build_inputs(call), is_symbolic)
    script.imports.append("from torch._subclasses import FakeTensorMode")
    options = ""
    if is_symbolic or fake.rejection or any(None in output.sizes for output in fake.results):
        script.imports.append("from torch.fx.experimental.symbolic_shapes import ShapeEnv")
        options = f"shape_env=ShapeEnv(), static_shapes={not is_symbolic}"
    fakes = {slot: f"mode.from_tensor({variable})" for slot, variable in script.variables.items()}
    script.add_rejectable(f"real = {script.format_call(call)}")
    script.add_lines(f"with FakeTensorMode({options}) as mode:")
    assertions = []
    if not fake.rejection:
        fake_outputs = {output.slot: output for output in fake.results}
        for output in real.results:
            if output.slot in fake_outputs:
                assertions += _list_assertions(script, output, fake_outputs[output.slot], fakes)
                if assertions:
                    break
        else:
            raise NotExpressibleError
    script.add_lines(f"    fake = {script.format_call(call, fakes)}", *assertions[:1])


def _write_specialization(call: Call, script: PlainScript) -> None:
    fake = script.backend.execute_fake(call, build_inputs(call), is_symbolic=True)
    if not (position := find_needless_specialization(script.backend, call, fake)):
        raise NotExpressibleError
    slot, dim = position
    script.define_tensors(call)
    script.imports += [
        "from torch._subclasses import FakeTensorMode",
        "from torch.fx.experimental.symbolic_shapes import ShapeEnv, is_concrete_int",
    ]
    variables = dict.fromkeys(script.variables.values())
    size = f"{script.variables[slot]}.size({dim})"
    script.add_lines(
        "with FakeTensorMode(shape_env=ShapeEnv(), static_shapes=False) as mode:",
        *(f"    {variable} = mode.from_tensor({variable})" for variable in variables),
        "    with torch._dispatch.python.enable_python_dispatcher():",
        f"        {script.format_call(call)}",
        f"assert not is_concrete_int({size}), 'the fake kernel has specialized {size}'",
    )


def _list_assertions(
    script: PlainScript, real: OutputValue, fake: OutputValue, fakes: dict[Slot, str]
) -> list[str]:
    """List the assertions that `fake` fails. A fake input that one needs gets a variable."""
    real_result, fake_result = (script.format_result(name, real.slot) for name in ("real", "fake"))
    what = script.failure.what
    if what == fake_rule.MISSING_TENSOR and real.kind != fake.kind:
        return [f"assert torch.is_tensor({fake_result}) == torch.is_tensor({real_result})"]
    if what == fake_rule.ALIASING:
        if not (slots := sorted({*real.aliased_arguments} ^ {*fake.aliased_arguments})):
            return []
        variable = script.variables[slots[0]]
        fake_input = script.arguments.allocate_name((f"fake_{variable}", -1))
        script.add_lines(f"    {fake_input} = {fakes[slots[0]]}")
        fakes[slots[0]] = fake_input
        is_alias = "torch._C._is_alias_of"
        return [
            f"assert {is_alias}({fake_result}, {fake_input}) == "
            f"{is_alias}({real_result}, {variable})"
        ]
    assertions = []
    for aspect, attribute in _list_differences(real, fake):
        if what in (aspect, fake_rule.SYMBOLIC):
            actual, expected = f"{fake_result}.{attribute}", f"{real_result}.{attribute}"
            assertions.append(f"assert {actual} == {expected}, ({actual}, {expected})")
    return assertions


def _list_differences(real: OutputValue, fake: OutputValue) -> list[tuple[str, str]]:
    """List the `what` and the attribute of each difference between two tensors."""
    if real.kind != "Tensor" or fake.kind != "Tensor":
        return []
    comparisons: list[tuple[str, str, object, object]] = [
        (fake_rule.SHAPE, "dim()", len(real.sizes), len(fake.sizes)),
        (fake_rule.DTYPE, "dtype", real.dtype, fake.dtype),
        (fake_rule.DEVICE, "device.type", real.device, fake.device),
        (fake_rule.FLAGS, "is_conj()", "conjugate" in real.flags, "conjugate" in fake.flags),
        (fake_rule.FLAGS, "is_neg()", "negative" in real.flags, "negative" in fake.flags),
    ]
    for dim, sizes in enumerate(zip(real.sizes, fake.sizes, strict=False)):
        comparisons.append((fake_rule.SHAPE, f"size({dim})", *sizes))
    if 0 not in real.sizes:
        for dim, strides in enumerate(zip(real.strides, fake.strides, strict=False)):
            if real.sizes[dim] != 1:
                comparisons.append((fake_rule.STRIDES, f"stride({dim})", *strides))
        offsets = real.storage_offset, fake.storage_offset
        comparisons.append((fake_rule.OFFSET, "storage_offset()", *offsets))
    return [
        (what, attribute)
        for what, attribute, expected, actual in comparisons
        if actual not in (None, expected)
    ]
