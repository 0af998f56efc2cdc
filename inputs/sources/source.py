"""What every source does, so that nothing outside this folder asks which one a job has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_evaluated
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.sources.request import Request, RequestColumns
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.split import Split

Files = Sequence[File | InMemory]
RawIds = dict[str, Any]
"""`candidate` maps features to ids as the files spell them, and `histories` has a list of such maps per history."""


class Source(ABC):
    """A job's data: from its files to the splits that training reads."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema

    @abstractmethod
    def build(self, files: dict[str, list[File]], fitting: Fitting, draft: Draft) -> list[Finding]:
        """Learn the encoding, write the splits into the draft, and return what the checks found. On all its workers."""

    @abstractmethod
    def most_workers(self, files: dict[str, list[File]]) -> int:
        """About how many `build` can keep busy."""

    @abstractmethod
    def open_splits(self, folder: Path, encoding: Encoding) -> dict[str, Split]:
        """What `build` wrote."""

    @abstractmethod
    def held_out_paths(self) -> list[str] | None:
        """The job's test files, or else its valid files. None if held-out rows come from preparing the data."""

    @abstractmethod
    def featurizer(self, encoding: Encoding) -> "Featurizer": ...


class Featurizer(ABC):
    """Turns rows and requests into samples, through the encoding that training used. Safe to share between threads."""

    columns: RequestColumns

    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        self.schema, self.encoding = schema, encoding

    def rows(self, files: Files, *, labelled: bool = False) -> Iterator[Samples]:
        """A sample for each row, in chunks. Neighbours with equal histories share them."""
        chunks = self._rows(files, labelled)
        return check_evaluated(chunks, self.schema) if labelled else chunks

    def request(self, history: Any, candidates: Any, context: Any) -> Samples:
        """A sample for each candidate, of which there must be one. The arguments are those of `Scorer.rank`."""
        return self._request(Request(history, candidates, context, self.columns, self.schema.source))

    @abstractmethod
    def _rows(self, files: Files, labelled: bool) -> Iterator[Samples]: ...

    @abstractmethod
    def _request(self, request: Request) -> Samples: ...

    @abstractmethod
    def raw_ids(self, files: Files, samples: dict[int, Samples]) -> list[RawIds]:
        """For single samples, each under its row's number in `files`."""

    @abstractmethod
    def candidate_keys(self, feature: str, files: Files, chunks: Iterable[Samples]) -> Array:
        """The keys of the first held-out candidates, whatever the vocabulary made of them in these `chunks`."""

    def finish_export(self, folder: Path, with_histories: bool) -> None:  # noqa: B027
        """Note in an export's copy of the encoding whether it holds users' events."""

    def describe(self) -> dict[str, Any]:
        """What a client should know beside the `columns`."""
        return {}

    def has_unknown_user(self, samples: Samples) -> bool:
        """For a request that brought no history: whether there was none to look up for one of its users."""
        return False


def shown(value: Any) -> Any:
    """A raw id, as JSON can hold it."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if value is None or isinstance(value, int | str) else str(value)
