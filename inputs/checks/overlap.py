"""Held-out rows that are also trained on."""

from collections.abc import Iterator
from math import sqrt

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.fields.keys import locate
from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.storage.split import CHUNK_ROWS
from dinrec.inputs.storage.store import Store
from dinrec.inputs.system.workers import Workers

_PROBES = 2000
_FILTER_BITS = 18
_LEAST_ROWS, _LEAST_SHARE, _DEVIATIONS = 8, 0.02, 5
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def trained_on(stores: dict[str, Store], workers: Workers) -> Iterator[Finding]:
    """Rows with few features repeat by nature, so the yardstick is how often training rows repeat each other."""
    if len(stores) == 1:
        return
    probes = {name: _probes(store) for name, store in stores.items() if name != "train"}
    probes["train"] = _hashes(stores["train"].samples.between(0, _PROBES))  # it is shuffled
    sought = np.unique(np.concatenate(list(probes.values())))
    counts = np.sum(workers.from_all(_occurrences(sought, stores["train"], workers)), 0)
    copies = {name: counts[np.searchsorted(sought, hashes)] for name, hashes in probes.items()}
    repeats = copies.pop("train") > 1
    for name, found in copies.items():
        if _is_more_often(found > 0, repeats):
            message = (
                f"data.{name}: {np.count_nonzero(found):,} of {len(found):,} rows looked at are also in data.train, "
                f"whose own rows repeat in {repeats.mean():.1%} of cases. Its metrics would reward learning by heart; "
                "see that `train` doesn't take in the same files or rows."
            )
            yield Finding("overlap", name, message)


def _is_more_often(held_out: Array, train: Array) -> bool:
    if held_out.sum() < _LEAST_ROWS:
        return False
    usual, pooled = train.mean(), np.concatenate([held_out, train]).mean()
    noise = sqrt(pooled * (1 - pooled) * (1 / len(held_out) + 1 / len(train)))
    drift = 0.25 * min(usual, 1 - usual)
    return bool(held_out.mean() - usual > max(_LEAST_SHARE, drift, _DEVIATIONS * noise))


def _probes(store: Store) -> Array:
    """The hashes of rows from all over a split, a few at a time, so that little of it is mapped at once."""
    rows = np.sort(np.random.default_rng(0).choice(len(store), min(len(store), _PROBES), replace=False))
    pieces = map(store.take, np.array_split(rows, 1 + len(store) // CHUNK_ROWS))
    return np.concatenate([_hashes(samples)[samples.weight > 0] for samples in pieces])


def _occurrences(sought: Array, train: Store, workers: Workers) -> Array:
    """How many of this worker's rows have each sorted hash. A table of their top bits spares most rows a search."""
    shift, possible = np.uint64(64 - _FILTER_BITS), np.zeros(1 << _FILTER_BITS, bool)
    possible[sought >> shift] = True
    counts = np.zeros(len(sought), np.int64)
    for start in range(workers.rank * CHUNK_ROWS, len(train), workers.size * CHUNK_ROWS):
        hashes = _hashes(train.samples.between(start, start + CHUNK_ROWS))
        train.release()
        index, found = locate(sought, hashes[possible[(hashes >> shift).view(np.int64)]])
        counts += np.bincount(index[found], minlength=len(sought))
    return counts


def _hashes(samples: Samples) -> Array:
    """Of each row. A list goes in by its length and its first and last ids, which is far quicker than by all."""
    columns = [samples.label.view(np.uint32), *samples.ids.values(), *samples.numbers.view(np.uint32).T]
    for bag in samples.bags.values():
        columns += _outline(bag)
    for history in samples.histories.values():
        columns += [column[samples.owner] for column in _outline(history)]
    hashes = samples.group.copy()
    for column in columns:
        np.add(hashes, column, out=hashes, dtype=np.uint64, casting="unsafe")
        hashes *= _MULTIPLIER
    return hashes


def _outline(lists: Lists) -> list[Array]:
    columns = [lengths := lists.lengths]
    for ids in filter(len, lists.values.values()):
        columns += [ids.take(at, mode="clip") * (lengths > 0) for at in (lists.offsets[:-1], lists.offsets[1:] - 1)]
    return columns
