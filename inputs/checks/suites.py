"""Which checks each kind of data gets."""

from collections.abc import Iterable, Iterator

import numpy as np

from dinrec.inputs.checks.findings import Finding, refuse
from dinrec.inputs.checks.foreign import foreign_in_training, foreign_to_model
from dinrec.inputs.checks.labels import ignored_labels, label_counts, one_class_file, one_class_splits
from dinrec.inputs.checks.leaks import item_columns_as_context, leaking_features
from dinrec.inputs.checks.overlap import trained_on
from dinrec.inputs.checks.padding import padded_histories
from dinrec.inputs.checks.splits import poor_splits
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.reading.files import File
from dinrec.inputs.samples import Samples
from dinrec.inputs.storage.store import Store
from dinrec.inputs.system.workers import Workers

_FOR_A_MODEL = "in the run's job.toml, and export again if you score with an export"


def check_chunk(parsed: Parsed, schema: Schema, place: str, encoding: Encoding | None = None) -> list[Finding]:
    """Impression rows before they are encoded, which makes all unseen ids one. Training rows have no encoding yet."""
    findings = list(padded_histories(parsed, schema, place, encoding))
    if encoding:
        findings += foreign_to_model(parsed, schema, place, encoding)
    return findings


def check_impressions(
    stores: dict[str, Store], schema: Schema, encoding: Encoding, workers: Workers
) -> Iterator[Finding]:
    """All workers help with the one check that goes through every row. Only the leader has all findings."""
    assert schema.data
    overlaps = list(trained_on(stores, workers))
    if not workers.leads:
        return
    yield from one_class_splits(stores, schema.data.label)
    yield from foreign_in_training(stores["train"].samples, schema, encoding)
    yield from leaking_features(stores["train"].samples, schema)
    yield from overlaps


def check_events(stores: dict[str, Store], schema: Schema, file: File, events: int) -> Iterator[Finding]:
    """`stores` hold the targets of a log with so many `events` to predict, of which `file` is the first part."""
    assert schema.events
    yield from poor_splits(stores, schema.events, events)
    if schema.events.label:
        yield from one_class_splits(stores, schema.events.label)
        yield from leaking_features(stores["train"].samples, schema)
    else:
        yield from ignored_labels(file, schema.events)
        yield from item_columns_as_context(stores["train"].samples, schema)


def check_scored(parsed: Parsed, schema: Schema, encoding: Encoding) -> None:
    refuse(check_chunk(parsed, schema, "the rows to score", encoding), schema, _FOR_A_MODEL)


def check_evaluated(chunks: Iterable[Samples], schema: Schema) -> Iterator[Samples]:
    """Pass the chunks on, and judge their labels after the last."""
    counts = np.zeros(2, np.int64)
    for samples in chunks:
        counts += label_counts(samples)
        yield samples
    refuse(one_class_file(counts, schema.source.label or "label"), schema, _FOR_A_MODEL)
