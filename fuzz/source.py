"""The `Source` interface, from which generators draw, and its implementations.

A choice is the result of one draw, as an offset from the simplest result. A choice sequence
therefore determines a case, and smaller choices give a simpler case.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import chain
from struct import Struct
from typing import Self, TypeVar

T = TypeVar("T")


class Source(ABC):
    """The input of a generator. Subclasses implement `integer` and `chance`."""

    @abstractmethod
    def integer(self, low: int, high: int) -> int:
        """Return an integer from `low` to `high`, inclusive. It shrinks towards `low`."""

    @abstractmethod
    def chance(self, probability: float) -> bool:
        """Return True with `probability`. It shrinks to False."""

    def choice(self, options: Sequence[T]) -> T:
        """Return one of `options`. It shrinks towards the first."""
        return options[self.integer(0, len(options) - 1)]

    def repeat(self, max_count: int, probability: float, min_count: int = 0) -> Iterator[int]:
        """Yield 0, 1, 2, ..., one index for each element of a list of random length.

        After `min_count` elements, the list continues with `probability`, up to `max_count`.
        """
        for index in range(max_count):
            if index >= min_count and not self.chance(probability):
                return
            yield index
        self._record_forced_stop()

    def _record_forced_stop(self) -> None:  # noqa: B027
        """Account for the stop choice that a list of maximum length does not draw.

        This keeps later choices aligned when the shrinker deletes an element of that list.
        """

    def take(self, options: list[T]) -> T:
        """Remove one element from `options` and return it."""
        return options.pop(self.integer(0, len(options) - 1))

    def shuffled(self, items: Sequence[T]) -> list[T]:
        """Return `items` in random order. It shrinks to the original order."""
        remaining = list(items)
        return [self.take(remaining) for _ in items]


class RandomSource(Source):
    """Draws from a stream of 16-bit words, obtained by hashing `key` repeatedly.

    Seeding a `random.Random` instead would take a fifth of the time of a typical case.
    `choice` and `repeat` are overridden for speed only.
    """

    def __init__(self, key: bytes) -> None:
        self.reseed(key)

    def reseed(self, key: bytes) -> Self:
        """Start the stream of `key`, and return this source."""
        # Most cases need only the first block, and a generator that never starts is cheap.
        digest = blake2b(key).digest()
        later_words = chain.from_iterable(_iter_hash_blocks(digest))
        self._words = chain(_unpack_words(digest), later_words)
        return self

    def integer(self, low: int, high: int) -> int:
        value_count = high - low + 1
        if value_count < 256:
            return low + (next(self._words) * value_count >> 16)
        random_bits, bit_count = next(self._words), 16
        # Use at least 8 bits more than the range needs, to keep the bias small.
        while value_count >> (bit_count - 8):
            random_bits = random_bits << 16 | next(self._words)
            bit_count += 16
        return low + (random_bits * value_count >> bit_count)

    def chance(self, probability: float) -> bool:
        return next(self._words) < probability * 65536.0

    def choice(self, options: Sequence[T]) -> T:
        option_count = len(options)
        if option_count > 255:
            return options[self.integer(0, option_count - 1)]
        return options[next(self._words) * option_count >> 16]

    def repeat(self, max_count: int, probability: float, min_count: int = 0) -> Iterator[int]:
        words, threshold = self._words, probability * 65536.0
        for index in range(max_count):
            if index >= min_count and next(words) >= threshold:
                return
            yield index


_unpack_words = Struct("<32H").unpack


def _iter_hash_blocks(key: bytes) -> Iterator[tuple[int, ...]]:
    while True:
        key = blake2b(key).digest()
        yield _unpack_words(key)


class ReplaySource(Source):
    """Replays the sequence `choices`.

    Every sequence is valid, so the shrinker may edit one freely: a choice that is out of range is
    clamped, and a missing choice is 0.
    """

    def __init__(self, choices: Sequence[int]) -> None:
        self._choices = iter(choices)

    def integer(self, low: int, high: int) -> int:
        value = low + next(self._choices, 0)
        return value if value < high else high

    def chance(self, probability: float) -> bool:
        return next(self._choices, 0) > 0

    def _record_forced_stop(self) -> None:
        next(self._choices, 0)


class RecordingSource(Source):
    """Draws from `inner`, and records each choice and its maximum."""

    def __init__(self, inner: Source) -> None:
        self._inner = inner
        self.choices: list[int] = []
        self.max_choices: list[int] = []
        self.spans: list[tuple[int, int]] = []
        """The (start, stop) range in `choices` of each list element from `repeat`."""

    def integer(self, low: int, high: int) -> int:
        value = self._inner.integer(low, high)
        self.choices.append(value - low)
        self.max_choices.append(high - low)
        return value

    def chance(self, probability: float) -> bool:
        value = self._inner.chance(probability)
        self.choices.append(int(value))
        self.max_choices.append(1)
        return value

    def _record_forced_stop(self) -> None:
        self._inner._record_forced_stop()
        self.choices.append(0)
        self.max_choices.append(0)

    def repeat(self, max_count: int, probability: float, min_count: int = 0) -> Iterator[int]:
        start = len(self.choices)
        for index in super().repeat(max_count, probability, min_count):
            yield index
            stop = len(self.choices)
            if index < min_count:
                # A required element has no continue choice. When it is deleted, the next element
                # becomes required, so that element's continue choice must be deleted too.
                stop += 1
            self.spans.append((start, stop))
            start = len(self.choices)
