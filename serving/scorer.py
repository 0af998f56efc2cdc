"""An exported model, ready to score raw ids."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, InvalidProtobuf

from dinrec.inputs.candidates import encoded
from dinrec.inputs.checksums import Damaged
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.events.log import EventLog
from dinrec.inputs.lists import joined
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading.files import Data, sources
from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.scores import probability, write_scores
from dinrec.serving.manifest import Manifest, table_file
from dinrec.serving.request import Requests, candidate_rows
from dinrec.serving.table import Table

onnxruntime.disable_telemetry_events()

_PAIRS_PER_CALL = 2048
"""Of candidate and event. The tower's temporaries then stay in the cache."""
_SHARED_FROM = 8
"""Fewer candidates than this are not worth a call of their own."""


class Scorer:
    """Loads at once, since tables and vocabularies are memory-mapped. Safe to share between threads."""

    def __init__(self, folder: str | PathLike[str], accept: Sequence[str] = ()) -> None:
        """`accept` adds to the findings that the model's job accepts in the rows to score."""
        self.manifest = manifest = Manifest.of(path := Path(folder))
        self.schema = schema = manifest.inputs.with_source(accept=[*manifest.inputs.source.accept, *accept])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3  # calls are small; threads run side by side
        try:
            manifest.verify(path)
            self.encoding = Encoding(path / "encoding", schema)
            self.log = EventLog(schema, self.encoding) if schema.events else None
            self._tables = {name: Table(table_file(path, schema, name)) for name in schema.named("id", "bag")}
            self._refiner = {n: Table(table_file(path, schema, n, refiner=True)) for n in manifest.refiner_fields}
            self._tower = onnxruntime.InferenceSession(
                (path / "tower.onnx").read_bytes(), options, ["CPUExecutionProvider"]
            )
        except (OSError, ValueError, KeyError, InvalidProtobuf, InvalidArgument, Fail) as error:
            raise UserError(f"{path} is damaged or incomplete: {error}") from error
        if any(len(table) != len(self.encoding.vocabularies[name]) for name, table in self._tables.items()):
            raise Damaged.at(path)
        self._inputs = [given.name for given in self._tower.get_inputs()]
        self.requests = Requests(schema, self.encoding)

    def score(self, data: Data) -> Array:
        """The click probability of each row of an Arrow table, a DataFrame or files."""
        chunks = encoded(sources(data), self.schema, self.encoding, labelled=False)
        return np.concatenate([np.empty(0), *ahead(self.probabilities, chunks)])

    def predict(self, data: Data, out: str | PathLike[str], keep: Sequence[str] = ()) -> None:
        """Stream the scores to a Parquet, CSV or TSV file, beside the columns to `keep`."""
        chunks = encoded(files := sources(data), self.schema, self.encoding, labelled=False)
        write_scores(ahead(self.probabilities, chunks), Path(os.fspath(out)), files, keep, self.schema.source)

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
        return self.probabilities(self.encode(history, rows, context or {})) if rows else np.empty(0)

    def encode(
        self,
        history: Mapping[str, Sequence[Any]] | None,
        candidates: Sequence[Mapping[str, Any]],
        context: Mapping[str, Any],
    ) -> Samples:
        """A request as samples. A bag in `context` is parsed once, and only its table rows are repeated."""
        shared = [name for name in self.schema.named("bag") if name in context]
        samples = self.requests.encode(history, candidates, {**context, **dict.fromkeys(shared)})
        if not shared:
            return samples
        first = {name: value for name, value in candidates[0].items() if name not in shared}
        once, bags = self.requests.encode(history, [first], context), dict(samples.bags)
        for name in shared:
            choice = [i if name in candidate else len(candidates) for i, candidate in enumerate(candidates)]
            bags[name] = joined(bags[name], once.bags[name]).take(np.array(choice))
        return replace(samples, bags=bags)

    def probabilities(self, samples: Samples) -> Array:
        samples = samples.sharing_histories() if samples.owner is None else samples
        single = {name: self._tables[name][ids] for name, ids in samples.ids.items()}
        bags = [self._sums(name, bag) for name, bag in samples.bags.items()]
        per_sample = {"features": np.hstack([*single.values(), *bags, samples.numbers])}
        for i, history in enumerate(samples.histories.values()):
            per_sample[f"candidate_{i}"] = np.hstack([single[field] for field in history.values])
        logits = np.empty(len(samples), np.float32)
        for lists, calls in _grids(samples):
            shared = self._histories(samples, lists)
            for rows in calls:
                feed = shared | {name: values[rows.ravel()] for name, values in per_sample.items()}
                (logits[rows.ravel()],) = self._tower.run(None, {name: feed[name] for name in self._inputs})
        return probability(logits)

    def _sums(self, name: str, bag: Lists) -> Array:
        vectors, filled = self._tables[name][bag.values[name]], bag.lengths > 0
        sums = np.zeros((len(filled), vectors.shape[1]), np.float32)
        sums[filled] = np.add.reduceat(vectors, bag.offsets[:-1][filled])
        return sums

    def _histories(self, samples: Samples, lists: Array) -> dict[str, Array]:
        """These lists of each history, padded in front to one length."""
        feed = {}
        for i, (name, history) in enumerate(samples.histories.items()):
            starts, ends = history.offsets[lists, None], history.offsets[lists + 1, None]
            positions = ends + np.arange(-max(int((ends - starts).max()), self.manifest.shortest), 0)
            present = feed[f"present_{i}"] = positions >= starts
            ids = {field: np.zeros(present.shape, np.int32) for field in history.values}
            for field, values in history.values.items():
                ids[field][present] = values[positions[present]]
            feed[f"events_{i}"] = np.dstack([self._tables[field][rows] for field, rows in ids.items()])
            if name == self.manifest.refined:
                feed["refiner_events"] = np.dstack([table[ids[field]] for field, table in self._refiner.items()])
        return feed


def _grids(samples: Samples) -> Iterator[tuple[Array, list[Array]]]:
    """G lists of the histories, and for each call of the tower the [G, C] samples that have them."""
    owner = np.arange(len(samples)) if samples.owner is None else samples.owner
    pairs = 8 + sum(history.lengths for history in samples.histories.values())
    counts = np.bincount(owner, minlength=np.size(pairs))
    for shared in np.flatnonzero(counts >= _SHARED_FROM):
        first, cost = np.searchsorted(owner, shared), np.take(pairs, shared)
        calls = min(counts[shared], 1 + counts[shared] * cost // _PAIRS_PER_CALL)
        yield np.array([shared]), np.array_split(first + np.arange(counts[shared]), calls)
    rest = np.flatnonzero(counts[owner] < _SHARED_FROM)
    rest = rest[np.argsort(np.take(pairs, owner[rest]))]  # similar lengths need little padding
    call = np.cumsum(np.take(pairs, owner[rest])) // _PAIRS_PER_CALL
    for rows in np.split(rest, np.flatnonzero(np.diff(call)) + 1) if len(rest) else []:
        yield owner[rows], [rows]
