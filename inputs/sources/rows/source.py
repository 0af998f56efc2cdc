"""The source of a job with `[data]`."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_scored
from dinrec.inputs.config import HistoryConfig, Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting
from dinrec.inputs.fields.kinds import HistoryField
from dinrec.inputs.fields.parsing import Parsed, gather
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.sources.request import Request, RequestColumns
from dinrec.inputs.sources.rows.parsing import parse_files
from dinrec.inputs.sources.rows.tasks import TASK_BYTES
from dinrec.inputs.sources.source import Featurizer, Files, RawIds, Source, shown
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.sharing import sharing_histories
from dinrec.inputs.storage.split import Split
from dinrec.inputs.storage.store import Store
from dinrec.inputs.system.prefetch import prefetched


class RowSource(Source):
    def build(self, files: dict[str, list[File]], fitting: Fitting, draft: Draft) -> list[Finding]:
        from dinrec.inputs.sources.rows.build import build_rows  # only this needs Numba

        return build_rows(self.schema, files, fitting, draft)

    def most_workers(self, files: dict[str, list[File]]) -> int:
        return 1 + sum(file.size for file in files["train"]) // TASK_BYTES

    def open_splits(self, folder: Path, encoding: Encoding) -> dict[str, Split]:
        return {name: Store(folder / name) for name in self.schema.source.paths()}

    def held_out_paths(self) -> list[str]:
        paths = self.schema.source.paths()
        return paths.get("test") or paths.get("valid") or []

    def featurizer(self, encoding: Encoding) -> Featurizer:
        return RowFeaturizer(self.schema, encoding)


class RowFeaturizer(Featurizer):
    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        super().__init__(schema, encoding)
        self.columns = RequestColumns(
            required={name: feature.kind for name, feature in schema.features.items()},
            optional={},
            history={column: "id" for history in schema.histories.values() for column in history.columns},
            needs_history=True,
        )

    def _rows(self, files: Files, labelled: bool) -> Iterator[Samples]:
        return prefetched(self._encode, parse_files(files, self.schema, labelled=labelled))

    def _encode(self, parsed: Parsed) -> Samples:
        check_scored(parsed, self.schema, self.encoding)
        return sharing_histories(self.encoding.encode(parsed))

    def _request(self, request: Request) -> Samples:
        histories = {name: _history_of(request, history) for name, history in self.schema.histories.items()}
        parsed = gather(len(request), request.fields(self.schema.features), histories, self.schema)
        return self.encoding.encode(parsed.with_columns(owner=np.zeros(len(request), np.int64)))

    def raw_ids(self, files: Files, samples: dict[int, Samples]) -> list[RawIds]:
        return [self._raw_ids_at(files, row) for row in samples]

    def _raw_ids_at(self, files: Files, row: int) -> RawIds:
        schema = self.schema
        linked = list(dict.fromkeys(field for name in schema.histories for field in schema.fields(name)))
        for chunk in read(files, list(dict.fromkeys([*linked, *self.columns.history])), schema.source):
            if row < len(chunk.rows):
                return {
                    "candidate": {name: shown(chunk.rows[name][row].as_py()) for name in linked},
                    "histories": {name: _raw_events(chunk, row, history) for name, history in schema.histories.items()},
                }
            row -= len(chunk.rows)
        raise UserError(f"{files[0].name} changed while it was read")

    def candidate_keys(self, feature: str, files: Files, chunks: Iterable[Samples]) -> Array:
        count, keys = sum(map(len, chunks)), np.empty(0, np.uint64)
        for chunk in read(files, [feature], self.schema.source):
            keys = np.append(keys, columns.ids(chunk, feature).each())
            if len(keys) >= count:
                break
        return keys[:count]


def _history_of(request: Request, history: HistoryConfig) -> HistoryField:
    events = request.events(history.columns)
    kept = min(len(events.rows), history.max_length)
    newest = events.piece(len(events.rows) - kept, kept)
    ids = {feature: columns.ids(newest, column) for column, feature in history.columns.items()}
    return HistoryField(ids, np.array([0, kept]))


def _raw_events(chunk: Chunk, row: int, history: HistoryConfig) -> list[dict[str, Any]]:
    fields = {}
    for column, feature in history.columns.items():
        lists, _ = columns.split(chunk, column, feature)
        fields[feature] = (lists[row].as_py() or [])[-history.max_length :]
    return [dict(zip(fields, map(shown, ids), strict=True)) for ids in zip(*fields.values(), strict=True)]
