"""The calls of one operator that are kept between runs.

They are only the first candidates of the next search, and are run and judged like any others, so
a file that is stale, damaged or absent changes no verdict on a call.
"""

from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from opconform.fuzz.operators.calls import Call, OperatorSchema
from opconform.reports.errors import UsageError
from opconform.reports.files import read_versioned_json, write_atomically

FORMAT = 1
_MAX_CALLS = 96
Document = TypeVar("Document", bound=Struct)


class SavedCorpus(Struct, kw_only=True):
    format: int = FORMAT
    calls: list[Call]
    checksum: str
    """Of `calls`, which fit the operator's schema only as they were saved."""


def compute_digest(value: object) -> str:
    return sha256(msgspec.json.encode(value)).hexdigest()[:12]


def get_corpus_path(directory: str, operator: OperatorSchema) -> Path:
    """Return the file of `operator`, which is another one once its parameters change."""
    types = [(item.name, item.kind, item.is_list, item.is_optional) for item in operator.parameters]
    digest = compute_digest([operator.name, types])
    return Path(directory, f"{operator.name.replace('::', '.')[:100]}-{digest}.json")


def read_saved(path: Path, document_type: type[Document]) -> Document | None:
    """Return the contents of the corpus file `path`, or None if it is absent or damaged."""
    try:
        return read_versioned_json(path, document_type, "corpus", FORMAT)
    except UsageError:
        return None


def write_saved(path: Path, document: Struct) -> None:
    """Write the corpus file `path`. If its directory is not writable, nothing is saved."""
    with suppress(UsageError):
        if not path.parent.exists():
            write_atomically(path.with_name(".gitignore"), b"*\n")
        write_atomically(path, msgspec.json.encode(document))


def load_calls(directory: str, operator: OperatorSchema) -> list[Call]:
    saved = read_saved(get_corpus_path(directory, operator), SavedCorpus)
    return (
        saved.calls[:_MAX_CALLS] if saved and saved.checksum == compute_digest(saved.calls) else []
    )


def save_calls(directory: str, operator: OperatorSchema, calls: Iterable[Call]) -> None:
    """Save the first few of `calls`."""
    distinct = [*dict.fromkeys(map(msgspec.json.encode, calls))][:_MAX_CALLS]
    decoded = [msgspec.json.decode(text, type=Call) for text in distinct]
    saved = SavedCorpus(calls=decoded, checksum=compute_digest(decoded))
    write_saved(get_corpus_path(directory, operator), saved)
