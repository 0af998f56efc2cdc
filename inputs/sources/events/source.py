"""The source of a job with `[events]`."""

from pathlib import Path

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting
from dinrec.inputs.reading.files import File
from dinrec.inputs.sources.events.featurizer import EventFeaturizer
from dinrec.inputs.sources.events.split import open_splits
from dinrec.inputs.sources.source import Featurizer, Source
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.split import Split


class EventSource(Source):
    def build(self, files: dict[str, list[File]], fitting: Fitting, draft: Draft) -> list[Finding]:
        from dinrec.inputs.sources.events.build import build_events  # only this needs DuckDB

        return draft.workers.on_leader(lambda: build_events(self.schema, files, fitting, draft))

    def most_workers(self, files: dict[str, list[File]]) -> int:
        """DuckDB and the threads use the cores of one machine."""
        return 1

    def open_splits(self, folder: Path, encoding: Encoding) -> dict[str, Split]:
        return open_splits(folder, self.schema, encoding)

    def held_out_paths(self) -> None:
        return None

    def featurizer(self, encoding: Encoding) -> Featurizer:
        return EventFeaturizer(self.schema, encoding)
