"""Fixed lookups with their expected results, from ONNX Runtime's test of its schema registries."""

from typing import Any

from msgspec import Struct, field

from opconform.conformance.call_checks import MethodCallCheck, convert_to_plain_data
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.generators.opset.opsets import Layering, Opset, Request


class LookupExample(Struct, frozen=True):
    case: Layering
    expected: Any = field(name="answer")
    is_future_opset: bool = field(default=False, name="past_the_newest")
    """If set, only a runtime that accepts future opsets returns `expected`. Others return None."""

    def build_check(self, method: str, target: Any) -> MethodCallCheck:
        dialect = getattr(target, "opset_dialect", None)
        if self.is_future_opset and not getattr(dialect, "accepts_future_opsets", False):
            expected = None
        else:
            expected = convert_to_plain_data(self.expected)
        layers, request = self.case.layers, self.case.request
        if method == "find_schema":
            return MethodCallCheck(method, request, (expected,))
        if method == "find_layered":
            return MethodCallCheck(method, (layers, request), (expected,))
        return MethodCallCheck(method, (layers[0], request), (expected,))

    def __str__(self) -> str:
        return str(self.case)


def _build_fixed_cases(*examples: LookupExample) -> FixedCases[LookupExample]:
    return FixedCases(CaseKind(LookupExample, lambda _: ()), lambda: examples)


def _build_built_in_example(
    domain: str, name: str, opset: int, since: int | None, is_future_opset: bool = False
) -> LookupExample:
    return LookupExample(Layering((), Request(domain, name, opset)), since, is_future_opset)


BUILT_IN_EXAMPLES = _build_fixed_cases(
    _build_built_in_example("", "Gemm", 10, 9),
    _build_built_in_example("ai.onnx.ml", "ArrayFeatureExtractor", 1, 1),
    _build_built_in_example("ai.onnx.ml", "ArrayFeatureExtractor", 99, 1, is_future_opset=True),
    _build_built_in_example("one", "A", 99, None),
)
DEVICE_COPY_EXAMPLES = _build_fixed_cases(
    _build_built_in_example("", "MemcpyToHost", 1, 1),
    _build_built_in_example("", "MemcpyToHost", 9999, 1, is_future_opset=True),
)

_FIRST = Opset("one", 0, 1, (("A", 1), ("B", 1)))
_OTHER_DOMAIN = Opset("two", 0, 1, (("B", 1),))
_SECOND = Opset("one", 1, 2, (("A", 2),))
_SECOND_TO_THIRD = Opset("one", 1, 3, (("A", 2),))
_FIFTH = Opset("one", 4, 5, (("C", 4), ("D", 5), ("E", 1)))


def _build_registry_example(
    opsets: dict[Opset, bool], name: str, opset: int, since: int | None, domain: str = "one"
) -> LookupExample:
    """Build a lookup in one registry. `opsets` maps each opset to whether it is accepted."""
    return LookupExample(
        Layering(((*opsets,),), Request(domain, name, opset)), [[*opsets.values()], since]
    )


REGISTRY_EXAMPLES = _build_fixed_cases(
    _build_registry_example({_FIRST: True}, "A", 1, 1),
    _build_registry_example({_FIRST: True}, "B", 1, 1),
    _build_registry_example({_FIRST: True}, "A", 1, None, domain="wrong"),
    _build_registry_example({_FIRST: True}, "Wrong", 1, None),
    _build_registry_example({_FIRST: True}, "A", 2, None),
    _build_registry_example({_FIRST: True}, "A", 0, None),
    _build_registry_example({_FIRST: True, _SECOND: False, _OTHER_DOMAIN: True}, "A", 1, 1),
    _build_registry_example(
        {_FIRST: True, _SECOND: False, _OTHER_DOMAIN: True}, "B", 1, 1, domain="two"
    ),
    _build_registry_example(
        {_FIRST: True, _OTHER_DOMAIN: True, Opset("one", 0, 1, (("A", 1),)): False}, "A", 1, 1
    ),
    _build_registry_example({_SECOND: True}, "A", 1, None),
    _build_registry_example({_SECOND: True}, "A", 2, 2),
    _build_registry_example({_SECOND: True}, "A", 3, None),
    _build_registry_example({_SECOND_TO_THIRD: True}, "A", 3, 2),
)


def _build_layered_example(
    layer_count: int, name: str, opset: int, expected: list[int] | None
) -> LookupExample:
    """Build a lookup in `layer_count` registries. `expected` is [registry index, since-version]."""
    layers = ((_FIRST, _OTHER_DOMAIN), (_SECOND,), (_FIFTH,))[:layer_count]
    return LookupExample(Layering(layers, Request("one", name, opset)), expected)


LAYERED_EXAMPLES = _build_fixed_cases(
    _build_layered_example(0, "A", 99, None),
    _build_layered_example(2, "A", 1, [0, 1]),
    _build_layered_example(2, "A", 2, [1, 2]),
    _build_layered_example(2, "B", 1, [0, 1]),
    _build_layered_example(2, "B", 2, [0, 1]),
    _build_layered_example(3, "D", 5, [2, 5]),
    _build_layered_example(3, "D", 4, None),
    _build_layered_example(3, "A", 5, None),  # no registry covers opset 3
    _build_layered_example(3, "C", 5, [2, 4]),
    _build_layered_example(3, "C", 4, [2, 4]),
    _build_layered_example(3, "E", 5, [2, 1]),
    _build_layered_example(3, "E", 1, [2, 1]),
)
