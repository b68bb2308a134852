"""Minimizes a failing case by deleting, lowering and reordering its choices."""

from collections.abc import Callable, Iterator
from time import monotonic
from typing import Generic

from opconform.fuzz.cases import CaseT, GeneratedCases, encode_json
from opconform.fuzz.source import ReplaySource

# Yields candidate choice sequences that differ from the current one from the given index on.
_ShrinkPass = Callable[[int], Iterator[list[int]]]
_MAX_DELETED_CHOICES = 8
_MAX_LINEAR_SEARCH_CHOICE = 23


def shrink_case(
    cases: GeneratedCases[CaseT],
    choices: list[int],
    still_fails: Callable[[CaseT], bool],
    timeout: float,
) -> CaseT:
    """Return the simplest case found within `timeout` seconds for which `still_fails` is true.

    `choices` is the choice sequence from which `cases` generates the original failing case.
    """
    return _Shrinker(cases, choices, still_fails, monotonic() + timeout).run_passes()


class _Shrinker(Generic[CaseT]):
    def __init__(
        self,
        cases: GeneratedCases[CaseT],
        choices: list[int],
        still_fails: Callable[[CaseT], bool],
        deadline: float,
    ) -> None:
        self.cases = cases
        self.still_fails = still_fails
        self.deadline = deadline
        self.best_case, self.recording = cases.record_case(ReplaySource(choices))
        self.best_sort_key = self.compute_sort_key(self.best_case, self.recording.choices)
        self.failure_cache = {encode_json(self.best_case): True}
        """The result of `still_fails` for each encoded case that has been run."""

    def run_passes(self) -> CaseT:
        """Run the shrink passes until none makes progress, and return the best case."""
        shrink_passes = (
            self.delete_element,
            self.lower_choice,
            self.delete_block,
            self.zero_choice_pair,
            self.move_element_forward,
        )
        # Any progress restarts from the first pass, so cheap passes are exhausted first.
        while any(self.run_pass(shrink_pass) for shrink_pass in shrink_passes):
            pass
        return self.best_case

    def run_pass(self, shrink_pass: _ShrinkPass) -> bool:
        """Apply `shrink_pass` at every index, and return whether the best case changed."""
        has_improved = False
        index = 0
        while index < len(self.recording.choices) and monotonic() < self.deadline:
            if any(self.try_candidate(choices) for choices in shrink_pass(index)):
                has_improved = True
            else:
                index += 1
        return has_improved

    def try_candidate(self, choices: list[int]) -> bool:
        """Adopt the case of `choices` if it is simpler and still fails; return whether it was."""
        case, recording = self.cases.record_case(ReplaySource(choices))
        encoded_case = encode_json(case)
        if self.failure_cache.get(encoded_case) is False or monotonic() > self.deadline:
            return False
        sort_key = self.compute_sort_key(case, recording.choices)
        if sort_key >= self.best_sort_key:
            return False
        if encoded_case not in self.failure_cache:
            self.failure_cache[encoded_case] = self.still_fails(case)
        if not self.failure_cache[encoded_case]:
            return False
        self.best_case, self.recording, self.best_sort_key = case, recording, sort_key
        return True

    def compute_sort_key(self, case: CaseT, choices: list[int]) -> tuple[int, ...]:
        """Return a key that is lower for a simpler `case`.

        The feature count comes first: an irrelevant feature makes the signature too specific.
        """
        feature_count = len(set(self.cases.kind.list_features(case)))
        nonzero_count = len(choices) - choices.count(0)
        size = self.cases.kind.get_size(case)
        return feature_count, size, nonzero_count, sum(choices), len(choices)

    def delete_element(self, index: int) -> Iterator[list[int]]:
        """Delete a list element whose choices start at `index`."""
        choices = self.recording.choices
        for start, stop in reversed(self.recording.spans):
            if start == index:
                yield choices[:start] + choices[stop:]

    def lower_choice(self, index: int) -> Iterator[list[int]]:
        """Replace the choice at `index` with a lower one."""
        choices = self.recording.choices
        prefix, choice, suffix = choices[:index], choices[index], choices[index + 1 :]
        if choice == 0:
            return
        # With a lower choice, the generator may consume fewer of the following choices, or more.
        for deleted_count in range(_MAX_DELETED_CHOICES + 1):
            yield [*prefix, 0, *suffix[deleted_count:]]
        yield [*prefix, 0, 0, *suffix]
        small_choices = range(1, min(choice, _MAX_LINEAR_SEARCH_CHOICE + 1))
        for replacement in (*small_choices, choice // 2, choice - 1):
            yield [*prefix, replacement, *suffix]

    def delete_block(self, index: int) -> Iterator[list[int]]:
        """Delete consecutive choices, starting at `index`."""
        choices = self.recording.choices
        for length in (_MAX_DELETED_CHOICES, 6, 5, 4, 3, 2, 1):
            yield choices[:index] + choices[index + length :]

    def zero_choice_pair(self, index: int) -> Iterator[list[int]]:
        """Set the choice at `index` and one later choice to 0.

        Some choices must change together, such as the keys of a kernel and of a tensor.
        """
        choices = self.recording.choices
        if choices[index] == 0:
            return
        for other_index in range(index + 1, len(choices)):
            if choices[other_index] != 0:
                candidate = list(choices)
                candidate[index] = candidate[other_index] = 0
                yield candidate

    def move_element_forward(self, index: int) -> Iterator[list[int]]:
        """Move a later list element to `index`, such as a definition before its kernels."""
        choices, spans = self.recording.choices, self.recording.spans
        if not any(start == index for start, _ in spans):
            return
        for start, stop in spans:
            if start > index:
                yield choices[:index] + choices[start:stop] + choices[index:start] + choices[stop:]
