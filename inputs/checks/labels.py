"""Labels of one class, and a label that the job of an event log ignores."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.config import EventsConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.reading.files import PARQUET_MAGIC, File
from dinrec.inputs.reading.stream import opened, read
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.storage.store import Store

_LEAST_ROWS, _PLENTY_OF_ROWS = 20, 200
_CHANCE = 1e-3
_NAMED_LIKE_A_LABEL = re.compile(
    "(is|has|was)?(label|target|y|click|clicked|clk|positive|nonclk|noclk)|click(label|flag)"
)
_CHUNKS_LOOKED_AT, _HEAD_BYTES = 4, 1 << 15


def label_counts(samples: Samples) -> Array:
    """How many rows have the label 0, and how many 1. Those of weight 0 don't count."""
    counted = samples.weight > 0
    positives = np.count_nonzero(counted & (samples.label == 1))
    return np.array([np.count_nonzero(counted) - positives, positives])


def one_class_splits(stores: dict[str, Store], column: str) -> Iterator[Finding]:
    counts = {name: _counts_until_both(store.read_only()) for name, store in stores.items()}
    shares = counts["train"] / counts["train"].sum()
    for name, found in counts.items():
        rows = found.sum()
        # A few held-out rows may lack the rarer label by chance.
        telling = name == "train" or rows >= _PLENTY_OF_ROWS or shares[found.argmax()] ** rows < _CHANCE
        if not found.all() and rows >= _LEAST_ROWS and telling:
            yield _one_class(found, column, name)


def one_class_file(counts: Array, column: str) -> Iterator[Finding]:
    if not counts.all() and counts.sum() >= _PLENTY_OF_ROWS:
        yield _one_class(counts, column, "evaluated")


def ignored_labels(file: File, config: EventsConfig) -> Iterator[Finding]:
    """For a log without `label`, all of whose rows count as positives."""
    if config.targets or not _may_name_a_label(file, config):
        return
    with opened(file, [config.user, config.item], config) as reader:
        names = [name for name in reader.names if _NAMED_LIKE_A_LABEL.fullmatch(simplified(name))]
    roles = [simplified(name) for name in (config.user, config.item, config.time, config.behaviour) if name]
    for name in [name for name in names if simplified(name) not in roles]:
        values = np.empty(0)
        with suppress(UserError):  # a column of anything but numbers or booleans is no label
            chunks = islice(read([file], [config.user, name], config), _CHUNKS_LOOKED_AT)
            values = np.concatenate([columns.floats(chunk, name) for chunk in chunks])
        values = values[~np.isnan(values)]
        positives, negatives = np.count_nonzero(values == 1), np.count_nonzero((values == 0) | (values == -1))
        if positives and negatives and positives + negatives == len(values) >= _LEAST_ROWS:
            message = (
                f"events.label: the column {name!r} looks like a label, with a 1 in {positives:,} of {len(values):,} "
                "rows, but without `label` every row trains as a positive. Name it as `label`, with 0s and 1s."
            )
            yield Finding("ignored_label", name, message)


def _may_name_a_label(file: File, config: EventsConfig) -> bool:
    """Finding a text file's columns is slow, and needless if no word near its top could be a label's name."""
    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    if head.startswith(PARQUET_MAGIC):
        return True
    words = {*re.findall(r"[^\W\d]+", head.decode(config.encoding, "replace")), *(config.columns or [])}
    return any(_NAMED_LIKE_A_LABEL.fullmatch(simplified(word)) for word in words)


def _counts_until_both(chunks: Iterable[Samples]) -> Array:
    counts = np.zeros(2, np.int64)
    for samples in chunks:
        counts += label_counts(samples)
        if counts.all():
            break
    return counts


def _one_class(counts: Array, column: str, rows: str) -> Finding:
    evidence = f"the label {column!r} is {counts.argmax()} in all {counts.sum():,} {rows} rows"
    if rows == "train":
        rest = "learn. Add rows of the other label, or train on an event log without `label`, which samples negatives"
    else:
        rest = "measure. Use rows of both labels"
    return Finding("one_class", column, f"{evidence}, so there is nothing to {rest}.")
