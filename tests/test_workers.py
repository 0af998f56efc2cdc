"""Preparing rows on several workers, and going on after a kill."""

import logging
import multiprocessing
import os
import re
import signal
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields import dictionary, tally
from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.prepare import prepare
from dinrec.inputs.reading import chunk
from dinrec.inputs.reading.ids import IntegerIds
from dinrec.inputs.samples import Lists, Samples, offsets_of
from dinrec.inputs.sources.rows import encoding, reading, source, storing, tasks
from dinrec.inputs.storage import drafts, shuffle
from dinrec.inputs.system import progress
from dinrec.inputs.system.workers import Local
from dinrec.trainer import load_job, train
from dinrec.trainer.distributed.ranks import joined
from dinrec.trainer.distributed.workers import RankWorkers
from jobs import changed, command, free_port, rows, slates, write_job
from ranks import on_ranks

TABLE = changed(slates(900, items=400, largest=20), weight=[0.0, 1, 2] * 300)


def in_small_parts(patch):
    """So that 900 rows make many tasks, pieces, dictionaries, ranges of keys and blocks."""
    for module, name, value in [
        (tasks, "TASK_BYTES", 3000),
        (source, "TASK_BYTES", 3000),
        (chunk, "CHUNK_VALUES", 600),
        (reading, "_LEAST_PIECE_BYTES", 1500),
        (reading, "_MOST_KEYS", 450),
        (reading, "_LEAST_SECONDS_BETWEEN_LINES", 0),
        (reading, "_WORK_PER_SAVING", 0),
        (tally, "_MERGE_KEYS", 200),
        (shuffle, "_BLOCK_BYTES", 6000),
        (drafts, "_SECONDS_BETWEEN_LOOKS", 0),
    ]:
        patch.setattr(module, name, value)


@pytest.fixture(scope="module")
def job_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    job_file = write_job(folder, valid=slates(200, 1, items=500))
    pq.write_table(TABLE, folder / "train.parquet", row_group_size=70)
    return job_file


def job_in(job_file, cache, **more):
    return load_job(job_file, {"data.cache": cache, "features.tags.min_count": 30} | more)


def stored(data):
    """Every byte of the result, but the checksums, which also say where a large file lies."""
    folder = data.encoding.folder.parent
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "checksums.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def expected(job_file, tmp_path_factory):
    """By one worker, with one task, one dictionary and one piece."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shuffle, "_BLOCK_BYTES", 6000)
        return stored(prepare(job_in(job_file, tmp_path_factory.mktemp("cache"))))


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_result_is_the_same_to_the_byte_on_any_workers(job_file, tmp_path, monkeypatch, expected, workers):
    in_small_parts(monkeypatch)
    data = prepare(job_in(job_file, tmp_path), workers=Local(workers))
    assert stored(data) == expected
    kept = [row for row in TABLE.to_pylist() if row["weight"]]
    counts = Counter(item for row in kept for item in {row["item"], *row["clicked"][-12:], *row["bought"]})
    vocabulary = data.encoding.vocabularies["item"]
    assert vocabulary.counts[vocabulary.rows(keys_of(pa.array(list(counts))))].tolist() == list(counts.values())
    assert data.encoding.distinct["words"] == len({word for row in kept for word in row["words"]})


def prepare_on_a_rank(job_file, caches):
    in_small_parts(patch := pytest.MonkeyPatch())
    chunks = counting_rows(patch)
    with joined() as ranks:
        return stored(prepare(job_in(job_file, caches[ranks.rank]), workers=RankWorkers(ranks.host))), sum(chunks)


def test_ranks_that_share_a_cache_read_each_row_once_between_them(job_file, tmp_path, expected):
    """The third rank is like a node with a disk of its own."""
    results = on_ranks(3, prepare_on_a_rank, job_file, [tmp_path / "shared", tmp_path / "shared", tmp_path / "own"])
    assert [result for result, _ in results] == [expected] * 3
    first, second, alone = (count for _, count in results)
    assert first + second == alone == 900 + 200 + 80
    assert min(first, second) > 400


def train_and_count(job_file, run):
    in_small_parts(patch := pytest.MonkeyPatch())
    chunks = counting_rows(patch)
    train(job_in(job_file, run.with_name("cache"), **{"train.max_steps": 1, "model.name": "base"}), run)
    return sum(chunks)


def test_training_with_a_cold_cache_uses_all_its_ranks(job_file, tmp_path):
    assert min(on_ranks(2, train_and_count, job_file, tmp_path / "run")) > 400


STEPS = {
    "reading": (reading, "write_piece", 20),
    "saving dictionaries": (reading.Journal, "append", 4),
    "encoding": (encoding, "write_piece", 9),
    "shuffling": (storing, "_arranged", 4),
    "before a block is recorded": (drafts.Record, "_write", 7),
    "checksums": (storing, "seal", 1),
}


def killed_in(step, job, workers):
    module, name, calls = STEPS[step]
    function, seen = getattr(module, name), []

    def dying(*arguments):
        seen.append(None)
        if len(seen) == calls:
            os.killpg(0, signal.SIGKILL)
        return function(*arguments)

    os.setpgid(0, 0)
    setattr(module, name, dying)
    prepare(job, workers=Local(workers))


def kill_in(step, job, workers):
    process = multiprocessing.get_context("fork").Process(target=killed_in, args=(step, job, workers))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def counting_rows(monkeypatch):
    parse, counts = reading._Reader._parse, []
    monkeypatch.setattr(reading._Reader, "_parse", lambda self, c: counts.append(len(c.rows)) or parse(self, c))
    return counts


@pytest.mark.parametrize("step", STEPS)
def test_a_killed_prepare_goes_on_from_its_finished_parts(job_file, tmp_path, monkeypatch, expected, step):
    in_small_parts(monkeypatch)
    kill_in(step, job_in(job_file, tmp_path), 2)
    read_again = counting_rows(monkeypatch)
    assert stored(prepare(job_in(job_file, tmp_path))) == expected
    assert sum(read_again) < 1000 if step in ("reading", "saving dictionaries") else not read_again
    assert not list(tmp_path.glob("*/draft*"))


def test_work_from_before_a_restart_of_the_machine_is_done_again(job_file, tmp_path, monkeypatch, expected):
    """What had not reached the disk is then lost, as this piece's content is."""
    in_small_parts(monkeypatch)
    kill_in("encoding", job_in(job_file, tmp_path), 1)
    piece = next(tmp_path.rglob("*.encoded"))
    piece.write_bytes(bytes(piece.stat().st_size))
    monkeypatch.setattr(drafts, "boot_id", lambda: "another")
    assert stored(prepare(job_in(job_file, tmp_path))) == expected


def test_several_machines_work_counts_on_any_other(job_file, tmp_path, monkeypatch, expected):
    in_small_parts(monkeypatch)
    monkeypatch.setattr(drafts, "boot_id", lambda: str(os.getpid()))
    monkeypatch.setattr(os, "sync", lambda: None)  # it would wait for all that other tests have written
    kill_in("shuffling", job_in(job_file, tmp_path), 2)
    read_again = counting_rows(monkeypatch)
    assert (stored(prepare(job_in(job_file, tmp_path))), read_again) == (expected, [])


def test_a_bad_row_on_one_worker_ends_all_with_its_place(tmp_path, monkeypatch, capfd):
    in_small_parts(monkeypatch)
    job_file = write_job(tmp_path)
    pq.write_table(changed(rows(900), label=[0, 1] * 400 + [7] + [0] * 99), tmp_path / "train.parquet", 70)
    for workers in (2, 3):
        with pytest.raises(UserError, match=r"train.parquet: column 'label', row 801: a label must be 0 or 1"):
            prepare(job_in(job_file, tmp_path / "cache"), workers=Local(workers))
    assert "Traceback" not in capfd.readouterr().err
    assert not list(tmp_path.glob("cache/*/draft*"))


def test_a_worker_that_dies_ends_the_others_and_loses_no_finished_part(job_file, tmp_path, monkeypatch, expected):
    in_small_parts(monkeypatch)
    leader, arranged = os.getpid(), storing._arranged
    monkeypatch.setattr(storing, "_arranged", lambda *given: arranged(*given) if os.getpid() == leader else os._exit(9))
    with pytest.raises(UserError, match="a worker has ended"):
        prepare(job_in(job_file, tmp_path), workers=Local(3))
    read_again = counting_rows(monkeypatch)
    assert (stored(prepare(job_in(job_file, tmp_path))), read_again) == (expected, [])


def test_the_shuffle_frees_the_disk_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 160_000)
    monkeypatch.setattr(reading, "_LEAST_PIECE_BYTES", 20_000)
    sizes, remove = [], drafts.Draft.remove

    def size(folder):
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    monkeypatch.setattr(
        drafts.Draft, "remove", lambda draft, files: sizes.append(size(draft.folder)) or remove(draft, files)
    )
    data = prepare(job_in(write_job(tmp_path, rows(500).take(np.arange(25_000) % 500)), tmp_path / "cache"))
    assert len(sizes) > 15
    assert max(sizes) < 1.3 * size(data.encoding.folder.parent)


def test_progress_has_the_rate_and_the_time_left(job_file, tmp_path, monkeypatch, caplog):
    in_small_parts(monkeypatch)
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_FIRST_LINE", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(logging.getLogger("dinrec"), "propagate", True)
    with caplog.at_level(logging.INFO, "dinrec"):
        prepare(job_in(job_file, tmp_path))
    for activity in ("Reading", "Encoding", "Shuffling"):
        pattern = rf"{activity} data.train: [\d,]+ rows/s, (\d+)% done, \d+:\d\d:\d\d left"
        shares = [int(found[1]) for line in caplog.messages if (found := re.fullmatch(pattern, line))]
        assert (len(shares) > 5, shares == sorted(shares), shares[-1]) == (True, True, 100)


IDS = st.lists(st.integers(0, 30) | st.integers(-(2**63), 2**63 - 1), max_size=6)


@given(st.lists(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=8), max_size=4), st.sampled_from([None, 7]))
def test_a_dictionary_counts_samples_like_sets_do(chunks, buckets):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dictionary, "_FIRST_CAPACITY", 2)
        counted, expected = dictionary.Dictionary(buckets), Counter()
    for pairs in chunks:
        sides = list(zip(*pairs, strict=True))
        numbered = counted.number(
            [IntegerIds(pa.array([i for ids in side for i in ids], pa.int64())) for side in sides]
        )
        samples = Samples.unlabelled({}, {}, np.empty((len(pairs), 0)))
        for number, (side, codes) in enumerate(zip(sides, numbered.codes, strict=True)):
            samples.histories[number] = Lists(offsets_of(list(map(len, side))), {"item": codes})
        counted.count(samples, "item")
        for first, second in pairs:
            keys = keys_of(pa.array(first + second, pa.int64())).tolist()
            expected.update({key % buckets if buckets else key for key in keys})
    assert dict(zip(counted.keys.tolist(), counted.counts.tolist(), strict=True)) == expected


def test_torchx_prepares_on_two_nodes_and_the_command_finds_the_result(job_file, tmp_path):
    cache = f"data.cache={tmp_path / 'cache'}"
    component = ["dinrec.prepare", "--config", job_file, "-j", "2x1", "--set", cache, "--rdzv_port", free_port()]
    done = command("torchx", "run", "-s", "local_cwd", *component, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("label rate") == 1
    again = command("dinrec", "prepare", job_file, "--nproc", 2, "--set", cache)
    assert ("label rate" in again.stdout, again.stderr) == (True, "")
    assert len(list(tmp_path.glob("cache/*/*/train"))) == 1
