"""The options of a run, declared once for the command line, pytest and the Python API.

pytest imports this in every project, so it imports only small standard-library modules.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Options(NamedTuple):
    rule: tuple[str, ...] = ()
    seed: int = 0
    cases: int | None = None
    time: float | None = None
    jobs: int | None = None
    shard: tuple[int, int] = (1, 1)
    engine: str = "fast"
    timeout: float = 1.0
    memory: int = 2048
    baseline: str | None = None
    update_baseline: bool = False
    option: tuple[tuple[str, str], ...] = ()
    json: str | None = None
    junit: str | None = None
    html: str | None = None
    markdown: str | None = None
    sarif: str | None = None
    corpus: str | None = None
    no_corpus: bool = False

    @property
    def outputs(self) -> dict[str, str]:
        """The report files, by format."""
        return {name: path for name in OUTPUT_FORMATS if (path := getattr(self, name))}


OUTPUT_FORMATS = ("json", "junit", "html", "markdown", "sarif")
CORPUS_FLAGS = ("corpus", "no-corpus")


class Flag(NamedTuple):
    name: str
    metavar: str
    help: str
    parse: Callable[[str], Any] | None = str
    """None for a boolean flag. It raises `ValueError` with a description of the valid values."""
    short: str = ""
    repeatable: bool = False

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")


def _parse_integer(text: str, minimum: int = 1, maximum: int = 10**12) -> int:
    digits = text.strip().replace("_", "")
    if not (digits.isdecimal() and len(digits) < 30 and minimum <= int(digits) <= maximum):
        raise ValueError(f"a whole number from {minimum} to {maximum:,}")
    return int(digits)


def _parse_seed(text: str) -> int:
    if text == "random":
        return int.from_bytes(os.urandom(4))
    try:
        return _parse_integer(text, 0, 2**63 - 1)
    except ValueError:
        raise ValueError("a whole number from 0 to 2**63 - 1, or 'random'") from None


def _parse_seconds(text: str) -> float:
    try:
        if 0 < float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of seconds above 0")


def _parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    try:
        return _parse_integer(index, 1, _parse_integer(count)), _parse_integer(count)
    except ValueError:
        raise ValueError("I/N with I from 1 to N, such as 2/4") from None


def _parse_engine(text: str) -> str:
    if text not in ("fast", "hypothesis"):
        raise ValueError("'fast' or 'hypothesis'")
    return text


def _parse_key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ValueError("KEY=VALUE")
    return key, value


def _parse_file_name(text: str) -> str:
    if not text:
        raise ValueError("the name of a file")
    return text


def _parse_directory_name(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("the name of a directory")
    return text


FLAGS = (
    Flag("rule", "GLOB", "Run only the rules that match. Repeatable.", repeatable=True),
    Flag("seed", "N", "The seed, or 'random' to explore. [0]", _parse_seed),
    Flag("cases", "N", "Cases for each generated rule. [set by the rule]", _parse_integer),
    Flag(
        "time",
        "SECONDS",
        "Search for this long. For operators, end the command by then.",
        _parse_seconds,
    ),
    Flag(
        "jobs", "N", "Workers. [one for each core]", lambda text: _parse_integer(text, 1, 256), "-j"
    ),
    Flag("shard", "I/N", "Run the I-th of N disjoint subsets of the cases.", _parse_shard),
    Flag("engine", "NAME", "'fast' or 'hypothesis'. [fast]", _parse_engine),
    Flag(
        "timeout", "SECONDS", "The time after which a case is a suspected hang. [1]", _parse_seconds
    ),
    Flag(
        "memory", "MB", "The limit on a worker's memory growth after import. [2048]", _parse_integer
    ),
    Flag(
        "baseline",
        "FILE",
        "Known failures, or 'builtin' for the bundled baselines.",
        _parse_file_name,
    ),
    Flag("update-baseline", "", "Search further, and add the failures to the baseline.", None),
    Flag(
        "option",
        "KEY=VALUE",
        "An option for the adapter. Repeatable.",
        _parse_key_value,
        "-o",
        True,
    ),
    Flag("json", "FILE", "Write the report, with a reproducer for each failure.", _parse_file_name),
    Flag("junit", "FILE", "Write the report as JUnit XML.", _parse_file_name),
    Flag("html", "FILE", "Write the report as one HTML page.", _parse_file_name),
    Flag("markdown", "FILE", "Write a short job summary in Markdown.", _parse_file_name),
    Flag("sarif", "FILE", "Write the new failures as SARIF, for annotations.", _parse_file_name),
    Flag(
        "corpus",
        "DIR",
        "Load and save the operators' calls here. [.opconform/corpus]",
        _parse_directory_name,
    ),
    Flag("no-corpus", "", "Do not use the default corpus.", None),
)


def parse_options(raw_options: dict[str, Any], prefix: str = "--") -> Options:
    """Parse `raw_options`, which holds the unparsed values by field name.

    Raise `ValueError` for an invalid value. The message spells its flag with `prefix`.
    """
    values = {}
    for flag in FLAGS:
        if (value := raw_options.get(flag.field)) in (None, (), []):
            continue
        if flag.name == "corpus" and not isinstance(value, str | os.PathLike):
            raise ValueError(f"{prefix}corpus takes the name of a directory, not {value!r}")
        texts = value if flag.repeatable and isinstance(value, list | tuple | set) else [value]
        parsed_values = []
        for text in texts:
            try:
                parsed_values.append(flag.parse(str(text)) if flag.parse else bool(text))
            except ValueError as error:
                raise ValueError(f"{prefix}{flag.name} takes {error}, not {text!r}") from None
        values[flag.field] = tuple(parsed_values) if flag.repeatable else parsed_values[0]
    return Options(**values)  # type: ignore[arg-type]


def validate_options(raw_options: dict[str, Any], prefix: str = "--") -> Options:
    """Parse `raw_options` as `parse_options` does, but raise `UsageError`."""
    from opconform.reports.errors import UsageError

    try:
        return parse_options(raw_options, prefix)
    except ValueError as error:
        raise UsageError(str(error)) from None


def split_outputs(arguments: Sequence[str], prefix: str = "--") -> tuple[dict[str, str], list[str]]:
    """Split `arguments`, which may be invalid, into the report files by format and the rest."""
    outputs, other_arguments = {}, []
    words = iter(arguments)
    for word in words:
        name, equals, value = word.removeprefix(prefix).partition("=")
        if word.startswith(prefix) and name in OUTPUT_FORMATS:
            outputs[name] = value if equals else next(words, "")
        else:
            other_arguments.append(word)
    return outputs, other_arguments
