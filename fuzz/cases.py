"""The sources of a rule's cases, and the index of each case."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from opconform.fuzz.source import RandomSource, RecordingSource, ReplaySource, Source

CaseT = TypeVar("CaseT")
SMALL_CASE_COUNT = 200
_MAX_ENUMERATED_CHOICE = 40
encode_json = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class CaseKind(Generic[CaseT]):
    """A type of case, with its features: the labels that distinguish one cause from another."""

    case_type: type[CaseT]
    list_features: Callable[[CaseT], Iterable[str]]
    get_size: Callable[[CaseT], int] = lambda _: 0
    """For shrinking, if the choice sequence of a case says little about its size."""
    list_fine_features: Callable[[CaseT], Iterable[str]] | None = None
    """A superset of the features, by which a varied regression corpus is selected."""
    list_crash_features: Callable[[CaseT], Iterable[str]] | None = None
    """Replaces `list_features` for a crash or a hang, whose signatures have no other detail."""

    def encode_case(self, case: CaseT) -> Any:
        """Return `case` as reports and baselines store it."""
        return msgspec.to_builtins(case)

    def encode_case_json(self, case: CaseT) -> bytes:
        return encode_json(case)

    def decode_case(self, data: Any) -> CaseT:
        return msgspec.convert(data, self.case_type)


@dataclass(frozen=True)
class FixedCases(Generic[CaseT]):
    """A finite list of cases."""

    kind: CaseKind[CaseT]
    load_cases: Callable[[], Sequence[CaseT]]
    get_missing_reason: Callable[[], str | None] = lambda: None
    """Returns why the cases cannot be loaded, or None if they can."""
    load_target_cases: Callable[[Any], Sequence[CaseT]] | None = None
    """For cases that come from a target's own tables. `load_cases` gives the reference's."""

    @cached_property
    def cases(self) -> Sequence[CaseT]:
        return self.load_cases()


@dataclass(frozen=True)
class GeneratedCases(Generic[CaseT]):
    kind: CaseKind[CaseT]
    generate_case: Callable[[Source], CaseT]
    generate_basic_case: Callable[[Source], CaseT] | None = None
    """Replaces `generate_case` in an export, if some of its cases need an optional capability."""

    def record_case(self, source: Source) -> tuple[CaseT, RecordingSource]:
        """Generate a case from `source`, and return it with the record of its choices."""
        recorder = RecordingSource(source)
        return self.generate_case(recorder), recorder

    def enumerate_small_cases(self) -> Iterator[tuple[CaseT, list[int]]]:
        """Yield distinct cases with their choice sequences, breadth first from the simplest."""
        seen: set[bytes] = set()
        queue: deque[Iterable[list[int]]] = deque([[[]]])
        queued_count = 1
        while queue:
            for prefix in queue.popleft():
                queued_count -= 1
                case, recorder = self.record_case(ReplaySource(prefix))
                if (encoded := encode_json(case)) in seen:
                    continue
                seen.add(encoded)
                yield case, recorder.choices
                if queued_count < 4 * SMALL_CASE_COUNT:
                    limits = [
                        min(limit, _MAX_ENUMERATED_CHOICE)
                        for limit in recorder.max_choices[len(prefix) :]
                    ]
                    queue.append(_extend_prefix(recorder.choices, len(prefix), limits))
                    queued_count += sum(limits)


def _extend_prefix(choices: list[int], start: int, limits: list[int]) -> Iterator[list[int]]:
    """Yield each prefix of `choices` past `start`, followed by one choice from 1 to its limit."""
    for index, limit in enumerate(limits, start):
        for value in range(1, limit + 1):
            yield [*choices[:index], value]


class IndexedCases(Generic[CaseT]):
    """The cases of a rule. Each depends only on the seed, the rule and its index."""

    def __init__(
        self, cases: GeneratedCases[CaseT] | FixedCases[CaseT], seed: int, rule_id: str
    ) -> None:
        self._cases = cases
        self._key_format = f"{seed} {rule_id} ".replace("%", "%%").encode() + b"%d"
        self._reseed = RandomSource(b"").reseed
        # Small cases are enumerated lazily, since most faults show before the last is needed.
        self._small_case_iterator = (
            cases.enumerate_small_cases() if isinstance(cases, GeneratedCases) else iter(())
        )
        self._small_cases: list[tuple[CaseT, list[int]]] = []

    def get_case(self, index: int) -> CaseT:
        if isinstance(self._cases, FixedCases):
            return self._cases.cases[index]
        if index < 2 * SMALL_CASE_COUNT and (small_case := self._get_small_case(index)):
            return small_case[0]
        return self._cases.generate_case(self._reseed(self._key_format % index))

    def get_cases(self, indices: range) -> list[CaseT]:
        """Return the case at each of `indices`, which must ascend."""
        if isinstance(self._cases, FixedCases) or indices.start < 2 * SMALL_CASE_COUNT:
            return [*map(self.get_case, indices)]
        generate_case, key_format = self._cases.generate_case, self._key_format
        return [generate_case(self._reseed(key_format % index)) for index in indices]

    def get_choices(self, index: int) -> list[int] | None:
        """Return the choice sequence of the case at `index`, or None for a fixed case."""
        if isinstance(self._cases, FixedCases):
            return None
        if small_case := self._get_small_case(index):
            return small_case[1]
        return self._cases.record_case(self._reseed(self._key_format % index))[1].choices

    def _get_small_case(self, index: int) -> tuple[CaseT, list[int]] | None:
        # Small cases have the first even indices, so that a short run has random ones too.
        if index >= 2 * SMALL_CASE_COUNT or index % 2:
            return None
        position = index // 2
        missing_count = max(position + 1 - len(self._small_cases), 0)
        self._small_cases += islice(self._small_case_iterator, missing_count)
        return self._small_cases[position] if position < len(self._small_cases) else None
