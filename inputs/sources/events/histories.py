"""Users' events as an encoding stores them, and what it knows of them even where it doesn't."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from dinrec.inputs.fields.encoding import HISTORY_FOLDERS, LOG_FACTS, LOG_RESTS
from dinrec.inputs.samples import Array
from dinrec.inputs.sources.events.negatives import search_within
from dinrec.inputs.sources.events.times import Times, TimeScale
from dinrec.inputs.storage.arrays import Arrays, ArraysWriter


class LogFacts(BaseModel):
    times: TimeScale | None
    """None if the log has only its order."""
    exact: bool = True
    """Whether times are read to the nanosecond."""
    has_events: bool = True
    has_rests: bool = False

    @staticmethod
    def of(folder: Path, timed: bool) -> "LogFacts":
        if (folder / LOG_FACTS).exists():
            return LogFacts.model_validate_json((folder / LOG_FACTS).read_text())
        # Format 1 has only the log itself to go by.
        return LogFacts(times=TimeScale.of(Arrays(folder / "log")["time",]) if timed else None, exact=False)

    def save(self, folder: Path) -> None:
        (folder / LOG_FACTS).write_text(self.model_dump_json())


@dataclass(frozen=True)
class Histories:
    """The events of user i lie at `offsets[i]:offsets[i + 1]`, oldest first."""

    users: Array
    """Sorted keys."""
    offsets: Array
    time: Array
    rest: Array | None
    """As in `Times`. None if all are zero."""
    fields: dict[str, Array]
    release: Callable[[], None] = lambda: None

    @staticmethod
    def open(folder: Path, has_rests: bool) -> "Histories":
        arrays = Arrays(folder / "log")
        rest = Arrays(folder / LOG_RESTS)["rest",] if has_rests else None
        users, offsets, time = (arrays[name,] for name in ("users", "offsets", "time"))
        return Histories(users, offsets, time, rest, arrays.under("fields"), arrays.release)

    def before(self, first: Array, end: Array, times: Times) -> Array:
        """In each slice `first:end`, where the events before that time end."""
        earlier = search_within(self.time, first, end, times.value, inclusive=False)
        if self.rest is None and not times.rest.any():
            return earlier
        tied = search_within(self.time, earlier, end, times.value, inclusive=True)
        if self.rest is None:
            return np.where(times.rest > 0, tied, earlier)
        return search_within(self.rest, earlier, tied, times.rest, inclusive=False)


class HistoriesWriter:
    def __init__(self, folder: Path, has_rests: bool) -> None:
        self._folder, self._has_rests = folder, has_rests
        self._log, self._rests = (ArraysWriter(folder / name) for name in HISTORY_FOLDERS)

    def append(self, piece: Mapping[str, Array], fields: Mapping[str, Array]) -> None:
        """The next stretch of each array. `piece` has those that aren't fields."""
        for name in ("users", "offsets", "time"):
            self._log.append((name,), piece[name])
        for name, rows in fields.items():
            self._log.append(("fields", name), rows)
        if self._has_rests:
            self._rests.append(("rest",), piece["rest"])

    def finish(self) -> Histories:
        self._log.finish()
        if self._has_rests:
            self._rests.finish()
        else:
            shutil.rmtree(self._rests.folder)
        return Histories.open(self._folder, self._has_rests)
