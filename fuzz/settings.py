"""The settings of the engine for one run."""

from typing import Literal

from msgspec import Struct

Engine = Literal["fast", "hypothesis"]


class Settings(Struct, frozen=True, kw_only=True):
    seed: int = 0
    case_count: int | None = None
    """For each generated rule. None is the rule's default, or unlimited with `time_limit`."""
    time_limit: float | None = None
    """In seconds, for all rules together."""
    worker_count: int = 1
    shard: tuple[int, int] = (1, 1)
    """The number of this shard, from 1, and the number of shards."""
    engine: Engine = "fast"
    timeout: float = 1.0
    """In seconds, for one case."""
    memory_limit_mb: int = 2048
    corpus_directory: str | None = None
    """The absolute path at which operators' corpora are loaded and saved. None for neither."""
    is_recording: bool = False
    """A baseline is being recorded, so the run has more cases and keeps a regression corpus."""
