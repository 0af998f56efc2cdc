"""Rows that repeat a history are stored, shuffled and trained as requests."""

from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dinrec.inputs.loader import Loader, Share
from dinrec.inputs.prepare import prepare
from dinrec.inputs.reading import chunk
from dinrec.inputs.samples import Lists, Samples, offsets_of
from dinrec.inputs.sources.rows import tasks
from dinrec.inputs.storage import shuffle
from dinrec.inputs.storage.sharing import MAX_CANDIDATES, sharing_histories
from dinrec.trainer import evaluate, load_job, train
from jobs import changed, rows, slates, write_job

HISTORIES = st.tuples(*[st.lists(st.integers(0, 1), max_size=2)] * 2)
RUNS = st.lists(st.tuples(HISTORIES, st.integers(1, 40)), max_size=5)


def samples_of(histories):
    lists = {
        side: Lists(
            offsets_of([len(h[side]) for h in histories]), {"item": np.array([i for h in histories for i in h[side]])}
        )
        for side in (0, 1)
    }
    samples = Samples.unlabelled({}, {}, np.empty((len(histories), 0)))
    samples.histories.update(lists)
    return samples


def histories_of(samples):
    """As nested lists, a sample at a time."""
    return [
        tuple(
            lists.values["item"][lists.offsets[r] : lists.offsets[r + 1]].tolist()
            for lists in samples.histories.values()
        )
        for r in samples.owner
    ]


@given(RUNS, st.integers(0, 200), st.integers(0, 200))
def test_equal_neighbours_share_their_histories_through_take_and_between(runs, start, stop):
    histories = [history for history, count in runs for _ in range(count)]
    shared = sharing_histories(samples_of(histories))
    assert len(shared.histories[0]) == sum(histories[i - 1 : i] != [h] or not any(h) for i, h in enumerate(histories))
    assert histories_of(shared) == histories_of(shared.unshared()) == histories
    assert histories_of(shared.between(start, stop)) == histories[start:stop]
    assert histories_of(shared.take(np.arange(len(histories))[::-3])) == histories[::-3]


@settings(max_examples=12)
@given(RUNS.filter(bool), st.lists(st.integers(0, 200), max_size=6))
def test_requests_are_runs_of_equal_histories_wherever_files_end(tmp_path_factory, runs, cuts):
    histories = [history for history, count in runs for _ in range(count)]
    expected, size = [], 0
    for i, history in enumerate(histories):
        expected.append(histories[i - 1 : i] != [history] or not any(history) or size == MAX_CANDIDATES)
        size = 1 if expected[-1] else size + 1
    clicked, bought = (pa.array(side, pa.list_(pa.int64())) for side in zip(*histories, strict=True))
    table = changed(rows(len(histories)), clicked=clicked, clicked_category=clicked, bought=bought)
    job_file = write_job(tmp_path_factory.mktemp("runs"))
    for number, (start, stop) in enumerate(pairwise([0, *sorted(cuts), 200])):
        pq.write_table(table[start:stop], job_file.with_name(f"part-{number}.parquet"))
    with patch.object(tasks, "TASK_BYTES", 1), patch.object(shuffle, "_BLOCK_BYTES", 1000):
        data = prepare(
            load_job(job_file, {"data.train": "part-*.parquet", "data.valid": "part-*.parquet", "data.accept": "all"})
        )
    train_owner, valid_owner = (data.splits[name].samples.owner for name in ("train", "valid"))
    assert valid_owner.tolist() == (np.cumsum(expected) - 1).tolist()
    assert sorted(np.bincount(train_owner)) == sorted(np.bincount(valid_owner))


def test_a_store_holds_each_history_once_and_an_epoch_each_row(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 9000)
    job_file = write_job(tmp_path, changed(slates(1003, 0), user=range(1003)))
    shared, copied = (prepare(load_job(job_file, {"data.share_histories": flag})) for flag in (True, False))
    assert len(shared.splits["train"].events("clicks")["item"]) < 0.4 * len(
        copied.splits["train"].events("clicks")["item"]
    )
    for name, vocabulary in shared.encoding.vocabularies.items():
        assert np.array_equal(vocabulary.counts, copied.encoding.vocabularies[name].counts)

    def epoch(data):
        """Each row's histories, by its user."""
        loaders, seen = [Loader(data, 100, 0, Share(rank, 3)) for rank in range(3)], []
        for step in range(loaders[0].steps_per_epoch):
            batches = [loader.batch(step) for loader in loaders]
            events = max(samples.histories["clicks"].offsets[-1] for samples, _ in batches)
            pairs = max(samples.history_lengths("clicks").sum() for samples, _ in batches)
            assert all(largest["clicks"] == (events, pairs) for _, largest in batches)
            seen += [pair for samples, _ in batches for pair in zip(samples.group, histories_of(samples), strict=True)]
        return sorted(seen)

    assert epoch(shared) == epoch(copied)
    assert len(epoch(shared)) == 1003


def test_requests_dont_depend_on_where_files_are_cut(tmp_path, monkeypatch):
    table = slates(400, 0, largest=40)
    whole = prepare(load_job(write_job(tmp_path / "whole", table))).digests()
    monkeypatch.setattr(chunk, "CHUNK_VALUES", 300)
    job_file = write_job(tmp_path / "cut")
    for number, (start, length) in enumerate([(0, 1), (1, 299), (300, 100)]):
        pq.write_table(table.slice(start, length), job_file.with_name(f"part-{number}.parquet"))
    assert prepare(load_job(job_file, {"data.train": "part-*.parquet"})).digests() == whole


def test_one_users_many_rows_spread_over_the_batches(tmp_path):
    """A file sorted by user, in which each user has one history throughout."""
    table = changed(rows(20).take(np.arange(8000) // 400), label=np.arange(8000) % 2, user=np.arange(8000) // 400)
    loader = Loader(prepare(load_job(write_job(tmp_path, table), {"data.accept": "all"})), 1000, 0, Share())
    assert min(len(set(loader.batch(step).samples.group)) for step in range(8)) >= 15


def test_sharing_changes_no_loss_or_metric_of_the_same_batch(tmp_path):
    """One batch holds all rows. Ids are hashed, since which ids are hidden follows a row's place in the store."""
    job_file = write_job(tmp_path, slates(251, 0), slates(80, 1), slates(80, 2))
    hashed = {f"features.{name}.hash": 101 for name in ("item", "tags", "category")} | {"train.batch_size": 251}
    shared, copied = (
        train(load_job(job_file, hashed | {"data.share_histories": flag}), tmp_path / str(flag))
        for flag in (True, False)
    )
    assert shared["test"] == pytest.approx(copied["test"], abs=1e-5)
    assert evaluate(tmp_path / "False") == pytest.approx(copied["test"], abs=1e-6)


def test_unseen_ids_count_for_each_candidate_that_sees_them(tmp_path):
    data = prepare(load_job(write_job(tmp_path, valid=slates(80, 1, items=90))))
    samples = data.splits["valid"].samples
    copies = [ids for ids, _ in samples.unshared().lookups("item")]
    assert data.encoding.unseen(samples)["item"] == (sum((ids == 0).sum() for ids in copies), sum(map(len, copies)))
    assert data.encoding.unseen_once(samples)["item"] < data.encoding.unseen(samples)["item"][0]
