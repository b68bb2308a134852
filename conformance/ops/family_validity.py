"""The validity of the calls of a plain callable: the families of its examples are valid."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import inf

from opconform.conformance.ops.requests import ProbeCalls, ProbeResult
from opconform.conformance.ops.snapshot import list_modes
from opconform.conformance.ops.validity import CallValidator
from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.fuzz.operators.constraints.confirmation import Verdict
from opconform.fuzz.operators.constraints.relations import Constraint
from opconform.fuzz.operators.constraints.repair import meets_constraints
from opconform.fuzz.operators.corpus import Corpus
from opconform.fuzz.operators.examples import list_small_versions, make_contiguous
from opconform.fuzz.operators.families import CallFamily
from opconform.fuzz.operators.family_inference import infer_family
from opconform.fuzz.operators.integers import estimate_cost, get_integers
from opconform.fuzz.operators.limits import OperatorLimits
from opconform.fuzz.operators.size_groups import SizeGroup, get_group_size
from opconform.fuzz.outcomes import Failed
from opconform.fuzz.source import Source
from opconform.fuzz.workers.worker import Worker, WorkerCrash

NO_INVALID_CALLS = "only valid variants of its examples are run"
_MAX_FAMILY_COUNT = 4
_MAX_ELEMENTS = 2**15
_MAX_INTERPRETED_OUTER_SIZE = 65


class FamilyValidator(CallValidator):
    """Few callables check their arguments, so that one accepts a call is no evidence at all."""

    def __init__(
        self, operator: OperatorSchema, limits: OperatorLimits, examples: Sequence[Call]
    ) -> None:
        super().__init__(operator, limits, ())
        self._defaults = {}  # a family tells an omitted argument from an explicit one
        self._given_examples = sorted(examples, key=estimate_cost)
        self._examples = [*examples, *map(make_contiguous, examples)]
        self._max_outer_size = _MAX_INTERPRETED_OUTER_SIZE if operator.is_interpreted else inf
        self._long_calls: list[Call] = []
        self._families: list[CallFamily] | None = None

    def prepare(self, worker: Worker, corpus: Corpus) -> None:
        """Infer a family for each of the smallest examples that differ in more than sizes."""
        if self._families is not None:
            return
        families: list[CallFamily] = []
        modes: list[set[object]] = []
        for example in self._given_examples:
            ranks = [(slot, len(operand.sizes)) for slot, operand in example.operands.items()]
            mode = (list_modes(example) - {"float16", "bfloat16"}) | {*ranks}
            if mode not in modes and len(families) < _MAX_FAMILY_COUNT:
                modes.append(mode)
                words = self._list_words(worker, example, corpus)
                # `ops.reference` reports a reference that rejects the example.
                for run_call in (
                    partial(self._run_call, worker),
                    partial(self.learner.run_call, worker),
                ):
                    if family := infer_family(self._operator, example, run_call, words):
                        families.append(family)
                        break
        self._families = families
        corpus.add_first_calls([family.base for family in families])
        self._long_calls = [
            call for family in families[:1] for call in family.list_long_calls(self._max_outer_size)
        ]
        for family in families:  # the shrinker lowers the integers of each step together
            integers = get_integers(family.base)
            for group in family.groups:
                size = get_group_size(family.base, group)
                corpus.mutator.steps.append({item: integers[item] // size for item in group})

    def _run_call(self, worker: Worker, call: Call) -> Verdict:
        """Return the verdict on `call`, which counts as rejected if the reference rejects it."""
        verdict, reference = self.learner.run_call(worker, call), self._operator.reference
        if verdict == "clean" and reference:
            reference_call = Call(reference, call.arguments)
            if self.inspector.inspect_call(worker, reference_call).verdict == "rejected":
                return "rejected"
        return verdict

    def _list_words(self, worker: Worker, example: Call, corpus: Corpus) -> list[str]:
        """Return the strings in the code that `example` reaches, if it has a string argument."""
        dictionary = corpus.mutator.dictionary
        if any(parameter.kind == "str" for parameter in self._operator.parameters):
            reply = worker.send_request(ProbeCalls(list_small_versions(example)[:1]))
            if not isinstance(reply, WorkerCrash) and isinstance(reply[0], ProbeResult):
                dictionary.add_constants(reply[0].feedback.constants)
        return [word for word in dictionary.words if word not in dictionary.dtypes]

    def generate_calls(self, source: Source, count: int) -> list[Call] | None:
        long_calls, self._long_calls = self._long_calls, []
        families = self._families or ()
        calls = (
            source.choice(families).generate_call(source, _MAX_ELEMENTS, self._max_outer_size)
            for _ in range(count if families else 0)
        )
        return [*long_calls, *filter(None, calls)]

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        return {
            name: bounds
            for family in self._families or ()
            for name, bounds in family.ranges.items()
        }

    def _find_family(self, call: Call) -> CallFamily | None:
        return next((item for item in self._families or () if item.contains_call(call)), None)

    def list_size_groups(self, call: Call) -> list[SizeGroup]:
        family, integers = self._find_family(call), get_integers(call)
        groups = [
            tuple(position for position in group if position in integers)
            for group in (family.groups if family else ())
        ]
        return [*filter(None, groups)]

    def constrain_call(self, call: Call, source: Source | None = None) -> Call | None:
        if self._families is None or call in self._examples:
            return call
        family = self._find_family(call)
        repaired = family and family.repair_call(call)
        limited = repaired and self._limits.constrain_call(repaired)
        return limited if limited and meets_constraints(limited, self.stated) else None

    def is_known_invalid(self, call: Call) -> bool:
        if self._families is None or make_contiguous(call) in self._examples:
            return False
        return not (self._find_family(call) and meets_constraints(call, self.stated))

    def add_valid_calls(self, worker: Worker, calls: Iterable[Call]) -> None:
        for call in calls:
            self.learner.add_valid_call(call)

    def pin_indices(self, call: Call) -> Call:
        return call

    def explain_failure(
        self, worker: Worker, call: Call, crash: Failed | None = None
    ) -> Constraint | None:
        return None

    def stays_valid(self, worker: Worker, original: Call, call: Call) -> bool:
        return not self.is_known_invalid(call)
