"""An exported model, ready to score raw ids."""

import os
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.reading.files import Data, files_of
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of
from dinrec.inputs.scores import probability, write_scores
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.sources.request import candidate_rows
from dinrec.inputs.storage.checksums import Damaged
from dinrec.inputs.system.prefetch import prefetched
from dinrec.models.spec import FEATURES, HistorySpec
from dinrec.serving.manifest import Manifest
from dinrec.serving.table import MappedTable

onnxruntime.disable_telemetry_events()

_PAIRS_PER_CALL = 2048
"""Of candidate and event. The tower's temporaries then stay in the cache."""
_PAIRS_PER_CANDIDATE = 8
"""What the head costs."""
_SHARED_FROM = 8
"""Fewer candidates than this are not worth a call of their own."""


class Scorer:
    """Loads at once, since tables and vocabularies are memory-mapped. Safe to share between threads."""

    def __init__(self, folder: str | PathLike[str], accept: Sequence[str] = ()) -> None:
        """`accept` adds to the findings that the model's job accepts in the rows to score."""
        path = Path(folder)
        self.manifest = manifest = Manifest.of(path)
        spec = manifest.spec
        self.schema = schema = manifest.inputs.with_source(accept=[*manifest.inputs.source.accept, *accept])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3  # calls are small; threads run side by side
        try:
            manifest.verify(path)
            self.encoding = Encoding(path / "encoding", schema)
            self.featurizer = source_of(schema).featurizer(self.encoding)
            self._tables = {
                tables.key: {name: MappedTable(path / spec.table_file(tables, name)) for name in tables.features}
                for tables in spec.table_sets
            }
            self._tower = onnxruntime.InferenceSession(
                (path / "tower.onnx").read_bytes(), options, ["CPUExecutionProvider"]
            )
        except (OSError, ValueError, KeyError, InvalidProtobuf, InvalidArgument, Fail) as error:
            raise UserError(f"{path} is damaged or incomplete: {error}") from error
        self._main_tables = self._tables[spec.tables.key]
        if any(len(table) != len(self.encoding.vocabularies[name]) for name, table in self._main_tables.items()):
            raise Damaged.at(path)
        self._inputs = [given.name for given in self._tower.get_inputs()]

    def score(self, data: Data) -> Array:
        """The click probability of each row of an Arrow table, a DataFrame or files."""
        chunks = self.featurizer.rows(files_of(data))
        return np.concatenate([np.empty(0), *prefetched(self.probabilities, chunks)])

    def predict(self, data: Data, out: str | PathLike[str], keep: Sequence[str] = ()) -> None:
        """Stream the scores to a Parquet, CSV or TSV file, beside the columns to `keep`."""
        files = files_of(data)
        chunks = self.featurizer.rows(files)
        write_scores(prefetched(self.probabilities, chunks), Path(os.fspath(out)), files, keep, self.schema.source)

    def rank(
        self,
        history: Mapping[str, Sequence[Any]] | None,
        candidates: Sequence[Mapping[str, Any]],
        context: Mapping[str, Any] | None = None,
    ) -> Array:
        """Each candidate's click probability after one history, which is looked up once.

        `history` maps its columns to lists, oldest event first. `context` has the features that all candidates share.
        """
        rows = candidate_rows(candidates)
        if not rows:
            return np.empty(0)
        return self.probabilities(self.featurizer.request(history, rows, context or {}))

    def probabilities(self, samples: Samples) -> Array:
        spec = self.manifest.spec
        vectors = {name: self._main_tables[name][samples.ids[name]] for name in spec.ids}
        vectors |= {name: self._sums(name, samples.bags[name]) for name in spec.bags}
        features, candidates = spec.arrange(vectors, samples.numbers, np.hstack)
        per_candidate = {FEATURES: features}
        for history, candidate in zip(spec.histories, candidates, strict=True):
            per_candidate[history.input_names.candidate] = candidate
        logits = np.empty(len(samples), np.float32)
        for requests, calls in _calls(samples):
            per_request: dict[str, Array] = {}
            for history in spec.histories:
                per_request |= self._padded_events(history, samples.histories[history.name], requests)
            for rows in calls:
                feed = per_request | {name: values[rows] for name, values in per_candidate.items()}
                (logits[rows],) = self._tower.run(None, {name: feed[name] for name in self._inputs})
        return probability(logits)

    def _sums(self, name: str, bag: Lists) -> Array:
        vectors, filled = self._main_tables[name][bag.values[name]], bag.lengths > 0
        sums = np.zeros((len(filled), vectors.shape[1]), np.float32)
        sums[filled] = np.add.reduceat(vectors, bag.offsets[:-1][filled])
        return sums

    def _padded_events(self, history: HistorySpec, lists: Lists, requests: Array) -> dict[str, Array]:
        """The tower's inputs for these requests' events, padded in front to one length."""
        starts, ends = lists.offsets[requests, None], lists.offsets[requests + 1, None]
        slots = max(int((ends - starts).max()), self.manifest.shortest)
        positions = ends + np.arange(-slots, 0)
        present = positions >= starts
        ids = {field: np.zeros(present.shape, np.int32) for field in history.fields}
        for field, rows in ids.items():
            rows[present] = lists.values[field][positions[present]]
        names = history.input_names
        feed = {names.present: present}
        feed[names.events] = np.dstack([self._main_tables[field][rows] for field, rows in ids.items()])
        if history.own_tables and names.own_events:
            own_tables = self._tables[history.own_tables.key]
            feed[names.own_events] = np.dstack([table[ids[field]] for field, table in own_tables.items()])
        return feed


def _calls(samples: Samples) -> Iterator[tuple[Array, list[Array]]]:
    """Groups of R requests, each with the R * C samples of every call of the tower that it takes."""
    costs = _PAIRS_PER_CANDIDATE + np.sum([history.lengths for history in samples.histories.values()], 0)
    counts = np.bincount(samples.owner, minlength=len(costs))
    firsts = offsets_of(counts)
    for request in np.flatnonzero(counts >= _SHARED_FROM):
        calls = min(counts[request], 1 + counts[request] * costs[request] // _PAIRS_PER_CALL)
        yield np.array([request]), np.array_split(np.arange(firsts[request], firsts[request + 1]), calls)
    # The small requests go many to a call. Those of one size fill a rectangle, and similar lengths need little padding.
    for count in np.unique(counts[counts < _SHARED_FROM]):
        requests = np.flatnonzero(counts == count)
        requests = requests[np.argsort(costs[requests])]
        call = np.cumsum(count * costs[requests]) // _PAIRS_PER_CALL
        for group in np.split(requests, np.flatnonzero(np.diff(call)) + 1):
            yield group, [(firsts[group, None] + np.arange(count)).ravel()]
