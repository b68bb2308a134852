"""`ops.fake`: the fake kernel, which compilers trust, describes what the real kernel returns."""

from collections.abc import Iterator
from typing import Any, Self

from msgspec.structs import replace

from opconform.conformance.ops.buffers import (
    ALL_ARGUMENTS,
    build_inputs,
    execute_cached,
    get_result_cache,
    store_result,
)
from opconform.conformance.ops.comparison import format_metadata, format_result_name
from opconform.conformance.ops.contract import (
    ExecutionResult,
    OperatorBackend,
    OutputValue,
    Rejection,
)
from opconform.conformance.ops.rule import define_operator_rule
from opconform.conformance.ops.rules.schema import list_undeclared_aliases
from opconform.conformance.ops.snapshot import CorpusSnapshot
from opconform.conformance.ops.specialization import find_needless_specialization
from opconform.fuzz.cases import encode_json
from opconform.fuzz.operators.calls import Call, Fill, OperatorSchema, format_slot
from opconform.fuzz.operators.cases import OperatorCase, StoredVariant
from opconform.fuzz.rule import InapplicableError, MismatchError, UnexercisedError

RAISES = "raises"
MISSING_TENSOR = "results"
SHAPE = "shape"
DTYPE = "dtype"
DEVICE = "device"
STRIDES = "strides"
OFFSET = "storage offset"
ALIASING = "aliasing"
FLAGS = "flags"
SYMBOLIC = "symbolic sizes"
SPECIALIZATION = "specialized size"
UNKNOWN_KIND = "unknown"
"""The `OutputValue.kind` of a result whose rank shape inference leaves open."""
NO_FAKE_KERNEL = "it has no fake kernel"
REJECTED_BY_FAKE = "its fake kernel rejects a call that its kernel accepts"
# A symbolic call costs 10 to 100 times as much as an eager one.
_SYMBOLIC_CASE_COUNT = 16
_FAKE_KERNEL = "the fake one"
_NO_FILL = Fill()


class FakeCase(OperatorCase, frozen=True):
    is_symbolic: bool = False
    """Also run the fake kernel with symbolic sizes."""

    def verify(self, backend: OperatorBackend) -> Iterator[str]:
        return self.compare_kernels(backend, checks_specialization=True)

    def compare_kernels(
        self, backend: OperatorBackend, checks_specialization: bool
    ) -> Iterator[str]:
        call = self.call
        fake = execute_fake_cached(backend, call)
        real = execute_cached(backend, call)
        if real.rejection:
            raise InapplicableError("it rejects the call")
        if fake.rejection:
            if self._is_clean_rejection(backend, fake.rejection):
                raise UnexercisedError(REJECTED_BY_FAKE)
            actual = f"an error from the fake one: {fake.rejection.message}"
            raise MismatchError(RAISES, "a result, as from the real kernel", actual)
        operator = backend.get_schema(call.operator)
        origin = "shape inference" if _uses_shape_inference(backend) else _FAKE_KERNEL
        _compare_results(operator, real, fake, origin)
        if fake.results and all(output.kind == UNKNOWN_KIND for output in fake.results):
            raise InapplicableError("no shape is inferred")
        is_data_dependent = any(None in output.sizes for output in fake.results)
        yield "data-dependent" if is_data_dependent else "static"
        # No compiler lets an operator resize an argument.
        is_traceable = not (real.resized or operator.only_changes_metadata)
        if self.is_symbolic and is_traceable and not _uses_shape_inference(backend):
            symbolic = backend.execute_fake(call, build_inputs(call), is_symbolic=True)
            _compare_symbolic(operator, real, symbolic)
            if checks_specialization:
                _check_specialization(backend, call, symbolic)
            yield "symbolic"

    def _is_clean_rejection(self, backend: OperatorBackend, rejection: Rejection) -> bool:
        """Return whether `rejection` may be validation that the real kernel lacks."""
        if self.is_example or rejection.defect or not rejection.is_deliberate:
            return False
        if not any(operand.layout for operand in self.call.operands.values()):
            return True
        # No layout makes a call invalid that the real kernel accepts.
        inputs = build_inputs(self.call, contiguous=ALL_ARGUMENTS)
        return bool(backend.execute_fake(self.call, inputs, is_symbolic=False).rejection)

    def to_stored(self) -> StoredVariant:
        return StoredVariant(self.call, variant=int(self.is_symbolic), is_example=self.is_example)

    @classmethod
    def from_stored(cls, data: Any) -> Self:
        stored = StoredVariant.from_stored(data)
        return cls(stored.call, bool(stored.variant), is_example=stored.is_example)


def _uses_shape_inference(backend: OperatorBackend) -> bool:
    """Return whether the fake kernel of `backend` is a graph's shape inference, with no symbols."""
    return getattr(backend, "uses_shape_inference", False) is True


def execute_fake_cached(backend: OperatorBackend, call: Call) -> ExecutionResult:
    """Return the result of the fake kernel, which sees no values, for concrete sizes."""
    key = b"fake" + encode_metadata(call, backend.get_schema(call.operator))
    cache = get_result_cache(backend)
    if key not in cache:
        store_result(
            backend, key, backend.execute_fake(call, build_inputs(call), is_symbolic=False)
        )
    return cache[key]


def encode_metadata(call: Call, operator: OperatorSchema | None = None) -> bytes:
    """Return a key that is equal for calls that differ only in values that no fake kernel gets."""
    size_names = [item.name for item in operator.parameters if item.holds_sizes] if operator else []
    operands = [item for item in call.operands.items() if item[0][0] not in size_names]
    return encode_json(
        call.with_atoms({slot: replace(operand, fill=_NO_FILL) for slot, operand in operands})
    )


def _compare_symbolic(
    operator: OperatorSchema, real: ExecutionResult, fake: ExecutionResult
) -> None:
    if fake.rejection:
        expected = "a result for symbolic sizes, as for concrete ones"
        raise MismatchError(SYMBOLIC, expected, fake.rejection.message)
    try:
        _compare_results(operator, real, fake)
    except MismatchError as error:
        actual = f"{error.actual}, for symbolic sizes"
        raise MismatchError(SYMBOLIC, error.expected, actual) from None


def _check_specialization(backend: OperatorBackend, call: Call, fake: ExecutionResult) -> None:
    if position := find_needless_specialization(backend, call, fake):
        slot, dim = position
        size = call.operands[slot].sizes[dim]
        raise MismatchError(
            SPECIALIZATION,
            f"{format_slot(slot)}.size({dim}) to stay symbolic, as the real kernel takes any value",
            f"the constant {size} after the fake one, so each value needs another compilation",
        )


def _compare_results(
    operator: OperatorSchema,
    real: ExecutionResult,
    fake: ExecutionResult,
    origin: str = _FAKE_KERNEL,
) -> None:
    real_outputs = {output.slot: output for output in real.results}
    fake_outputs = {output.slot: output for output in fake.results}
    for slot in real_outputs | fake_outputs:
        real_output, fake_output = real_outputs.get(slot), fake_outputs.get(slot)
        if what := _find_disagreement(operator, real_output, fake_output):
            name = format_result_name(real, slot)
            expected = _describe_output(real, real_output, what)
            raise MismatchError(
                what,
                f"{name} to be {expected}, as from the real kernel",
                f"{_describe_output(real, fake_output, what)} from {origin}",
            )


def _find_disagreement(
    operator: OperatorSchema, real: OutputValue | None, fake: OutputValue | None
) -> str | None:
    """Return the first aspect in which `fake` misdescribes `real`."""
    if fake and fake.kind == UNKNOWN_KIND:
        return None
    real = real if real and real.kind == "Tensor" else None
    fake = fake if fake and fake.kind == "Tensor" else None
    if not (real and fake):
        return MISSING_TENSOR if real or fake else None
    if len(real.sizes) != len(fake.sizes) or any(
        fake_size not in (None, size)
        for size, fake_size in zip(real.sizes, fake.sizes, strict=True)
    ):
        return SHAPE
    if real.dtype != fake.dtype:
        return DTYPE
    if real.device != fake.device:
        return DEVICE
    # No element is reached through the strides of an empty tensor, or of a dim of size 1.
    is_empty = 0 in real.sizes
    if not is_empty and any(
        size != 1 and fake_stride not in (None, stride)
        for size, stride, fake_stride in zip(real.sizes, real.strides, fake.strides, strict=False)
    ):
        return STRIDES
    if any(list_undeclared_aliases(operator, real)):
        return None  # the real kernel is at fault, which `ops.schema` reports
    if _get_aliases(real) != _get_aliases(fake):
        return ALIASING
    if not is_empty and fake.storage_offset not in (None, real.storage_offset):
        return OFFSET
    return FLAGS if real.flags != fake.flags else None


def _get_aliases(output: OutputValue) -> tuple[object, ...]:
    return output.aliased_arguments, output.aliased_results, output.identical_argument


def _describe_output(result: ExecutionResult, output: OutputValue | None, what: str) -> str:
    """Return the dtype and sizes of `output`, with its value for the aspect `what`."""
    if not output:
        return format_metadata(output)
    aliases = [format_slot(slot) for slot in output.aliased_arguments]
    aliases += [format_result_name(result, slot) for slot in output.aliased_results]
    if output.identical_argument:
        aliasing = f"that is {format_slot(output.identical_argument)} itself"
    else:
        aliasing = f"sharing memory with {', '.join(aliases)}" if aliases else "in its own memory"
    details = {
        STRIDES: f"with strides {list(output.strides)}",
        DEVICE: f"on {output.device}",
        OFFSET: f"at storage offset {output.storage_offset}",
        FLAGS: f"with the flags {list(output.flags)}",
        ALIASING: aliasing,
    }
    return f"{format_metadata(output)} {details.get(what, '')}".rstrip()


def derive_cases(snapshot: CorpusSnapshot) -> Iterator[FakeCase]:
    if snapshot.operator.fake_kernel != "registered":
        return
    for call in snapshot.examples:
        yield FakeCase(call, is_symbolic=True, is_example=True)
    count = _SYMBOLIC_CASE_COUNT
    for call in snapshot.select_covering_calls(snapshot.accepted, count, count):
        yield FakeCase(call, is_symbolic=True)
    # A fake kernel sees no values, so a call that differs only in those is run in another layout.
    seen_metadata: set[bytes] = set()
    for call in snapshot.accepted:
        metadata = encode_metadata(call, snapshot.operator)
        layout_probability = 1 / 2
        if metadata not in seen_metadata:
            seen_metadata.add(metadata)
            layout_probability = 1 / 6
            yield FakeCase(call)
        if (variant := snapshot.draw_layout_variant(call, layout_probability)) is not call:
            yield FakeCase(variant)


def _convert_deferred_case(case: OperatorCase) -> list[OperatorCase]:
    return [FakeCase(case.call, is_symbolic=True, is_example=case.is_example)]


RULE = define_operator_rule(
    "fake",
    FakeCase,
    derive_cases,
    statement=(
        "The fake kernel agrees with the real one on shape, dtype, aliasing, offset and the "
        "strides that matter, for concrete and for symbolic sizes, which it keeps symbolic."
    ),
    rests_on="`torch.library.register_fake`",
    needs=("execute_fake",),
    no_case_reason=NO_FAKE_KERNEL,
    report_order=7,
    convert_deferred_case=_convert_deferred_case,
)
