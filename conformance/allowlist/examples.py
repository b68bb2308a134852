"""Fixed operator list files with their expected results."""

from msgspec import Struct, field

from opconform.conformance.call_checks import REFUSED, MethodCallCheck
from opconform.fuzz.cases import CaseKind, FixedCases
from opconform.fuzz.generators.allowlist.list_files import KernelName


class ListFileExample(Struct, frozen=True, omit_defaults=True):
    """The `text` of a list file, a kernel or operator to look up, and the expected result."""

    text: str
    query: KernelName | str = field(name="asked")
    is_kept: bool | None = field(name="kept")
    """None if the file must be rejected."""
    may_reject: bool = field(default=False, name="may_refuse")

    def build_check(self, method: str) -> MethodCallCheck:
        allowed: tuple[object, ...]
        if self.is_kept is None:
            allowed = (REFUSED,)
        elif self.may_reject:
            allowed = (self.is_kept, REFUSED)
        else:
            allowed = (self.is_kept,)
        return MethodCallCheck(method, (self.text, self.query), allowed)

    def __str__(self) -> str:
        question = f"is {self.query} kept?" if isinstance(self.query, str) else self.query
        return f"{self.text}\n{question}"


def _build_fixed_cases(*examples: ListFileExample) -> FixedCases[ListFileExample]:
    return FixedCases(CaseKind(ListFileExample, lambda _: ()), lambda: examples)


def _build_config_example(
    is_kept: bool | None, operator: str, input_type: str | None, *lines: str
) -> ListFileExample:
    """Build an example that looks up `operator` at opset 13 in the config made of `lines`."""
    return ListFileExample(
        "\n".join(lines), KernelName("ai.onnx", operator, 13, input_type), is_kept
    )


def _build_typo_example(line: str) -> ListFileExample:
    """Build an example whose `line` has a typo, so it is rejected or does not keep Abs."""
    return ListFileExample(line, KernelName("ai.onnx", "Abs", 13), False, may_reject=True)


_ALL_OPERATORS = "!no_ops_specified_means_all_ops_are_required"
_GLOBAL_TYPES = "!globally_allowed_types"
_ABS = "ai.onnx;13;Abs"
_FLOAT_INPUT = '{"inputs": {"0": ["float"]}}'
_CAST = 'ai.onnx;13;Cast{"inputs": {"0": ["float"]}, "outputs": {"0": ["double"]}}'
_OUTPUTS_ONLY = 'ai.onnx;13;Cast{"outputs": {"0": ["float"]}}'
_ONE_HOT = 'ai.onnx;13;OneHot{"custom": [["int64_t", "float", "int64_t"]]}'

CONFIG_EXAMPLES = _build_fixed_cases(
    _build_config_example(False, "Abs", None, "# nothing"),
    _build_config_example(True, "Abs", None, _ALL_OPERATORS),
    _build_config_example(False, "Relu", None, _ALL_OPERATORS, _ABS),
    _build_config_example(True, "Abs", None, " ai.onnx ; 12, 13 ; Relu , Abs \r"),
    _build_config_example(True, "Abs", "double", f"{_GLOBAL_TYPES};float, double", _ABS),
    _build_config_example(True, "Abs", "float", f"{_GLOBAL_TYPES};float;", _ABS),
    _build_config_example(False, "Abs", "double", _ALL_OPERATORS, f"{_GLOBAL_TYPES};float"),
    _build_config_example(True, "Cast", "float", _CAST),
    _build_config_example(False, "Cast", "double", _CAST),
    # An entry without "inputs" is unspecified. It may be rejected, but must not drop the kernel.
    ListFileExample(
        _OUTPUTS_ONLY, KernelName("ai.onnx", "Cast", 13, "double"), True, may_reject=True
    ),
    _build_config_example(True, "Abs", None, "ai.onnx;13;Relu,,Abs,"),
    _build_config_example(False, "Abs", "double", f"{_ONE_HOT},Abs{_FLOAT_INPUT}"),
    _build_config_example(True, "Add", "int64_t", f"ai.onnx;13;Add{_FLOAT_INPUT}"),
    *(
        _build_config_example(
            is_kept, "DequantizeLinear", input_type, f"ai.onnx;13;DequantizeLinear{_FLOAT_INPUT}"
        )
        for input_type, is_kept in {
            "int8_t": True,
            "uint8_t": True,
            "int32_t": True,
            "bool": False,
        }.items()
    ),
    _build_config_example(None, "Abs", None, "ai.onnx;Abs"),
    _build_config_example(None, "Abs", None, "ai.onnx;13;Abs;Relu"),
    _build_config_example(None, "Abs", None, "ai.onnx;thirteen;Abs"),
    _build_config_example(None, "Abs", None, "!unknown;float", _ABS),
    _build_config_example(None, "Abs", None, _GLOBAL_TYPES, _ABS),
    _build_config_example(None, "Abs", "float", f"{_GLOBAL_TYPES};float32", _ABS),
    _build_config_example(
        None, "Abs", "float", f"{_GLOBAL_TYPES};float", f"{_GLOBAL_TYPES};double", _ABS
    ),
    _build_config_example(
        None, "Abs", "float", f"{_ABS}{_FLOAT_INPUT},Relu", f"{_GLOBAL_TYPES};float"
    ),
    _build_config_example(None, "Abs", "float", _ABS + _FLOAT_INPUT[:-1]),
    _build_config_example(None, "Abs", "float", _ABS + '{"inputs": {"0": [["float"]]}}'),
    ListFileExample(
        _ABS + '{"input": {}}', KernelName("ai.onnx", "Abs", 13), True, may_reject=True
    ),
    _build_typo_example(f"\ufeff{_ABS}"),
    _build_typo_example(f"{_ABS} Relu"),
    _build_typo_example(f"{_ABS} # a comment"),
    _build_typo_example(f"ai.onnx;13;{_FLOAT_INPUT}"),
    _build_typo_example(f"ai.onnx;13;Relu{_FLOAT_INPUT}Max"),
)

_YAML_WITH_ALL_KEYS = """\
include_all_operators: false
include_all_non_op_selectives: false
debug_info: [model.ptl]
operators:
  aten::add:
    name: aten::add
    is_root_operator: false
    is_used_for_training: false
    include_all_overloads: false
    debug_info: [model.ptl]
kernel_metadata:
  add_kernel: [Float, Int]
et_kernel_metadata:
  aten::add: [default]
custom_classes: [ns.Stack]
build_features: [quantisation]"""
_YAML_WITH_ALIASES = """\
operators:
  aten::add: &exact {include_all_overloads: false}
  aten::sub: *exact
  aten::mul: {<<: *exact, is_root_operator: false}"""


def _build_malformed_example(text: str) -> ListFileExample:
    return ListFileExample(text, "aten::add", None)


SELECTION_EXAMPLES = _build_fixed_cases(
    ListFileExample(_YAML_WITH_ALL_KEYS, "aten::add", True),
    ListFileExample(_YAML_WITH_ALL_KEYS, "aten::add.out", False),
    ListFileExample(_YAML_WITH_ALIASES, "aten::sub", True),
    ListFileExample(_YAML_WITH_ALIASES, "aten::mul.out", False),
    ListFileExample("include_all_operators: true", "aten::add", True),
    ListFileExample("operators: {aten::add aten::sub: {}}", "aten::add", False, may_reject=True),
    ListFileExample(f"debug_info: {'[' * 50}{']' * 50}", "aten::add", False, may_reject=True),
    _build_malformed_example(""),
    _build_malformed_example("operators: *missing"),
    _build_malformed_example("operators: &itself {aten::add: *itself}"),
    _build_malformed_example("operators: {}\ndebug_info\ninclude_all_operators: true"),
    _build_malformed_example("aten::add"),
    _build_malformed_example("operators:\n\taten::add: {}"),
    _build_malformed_example("operators: {aten::add: {}"),
    _build_malformed_example("operators: {aten::add: {}}\0"),
    _build_malformed_example("operator: {aten::add: {}}"),
    _build_malformed_example("operators: [aten::add]"),
    _build_malformed_example("operators: {[aten::add]: {}}"),
    _build_malformed_example("operators: {aten::add: {<<: 1}}"),
    _build_malformed_example("operators: {aten::add: {overloads: true}}"),
    _build_malformed_example("operators: {aten::add: {name: aten::sub}}"),
    _build_malformed_example("operators: {aten::add: {debug_info: model.ptl}}"),
    _build_malformed_example("operators: {aten::add: {is_root_operator: 'true'}}"),
    _build_malformed_example("include_all_operators: 1"),
    _build_malformed_example("debug_info: model.ptl"),
    _build_malformed_example("kernel_metadata: [add_kernel]"),
    _build_malformed_example("et_kernel_metadata: [aten::add]"),
)
