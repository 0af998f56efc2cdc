"""From Parquet to batches."""

import sys
from collections import Counter
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields import tally, vocabulary
from dinrec.inputs.loader import Loader, Share
from dinrec.inputs.prepare import prepare
from dinrec.inputs.reading import chunk, columns, files
from dinrec.inputs.sources.rows.parsing import parse_files
from dinrec.inputs.storage import shuffle
from dinrec.trainer import load_job
from jobs import changed, command, rows, write_job


def keys(values, kind=None, **options):
    return (
        columns.ids(chunk.Chunk(pa.record_batch({"id": pa.array(values, kind)}), "file", SourceConfig(**options)), "id")
        .each()
        .tolist()
    )


def prepared(folder, settings=None, **splits):
    return prepare(load_job(write_job(folder, **splits), settings))


def test_different_ids_stay_different():
    texts = [
        "001",
        "1",
        "+1",
        "1.0",
        " 1",
        "-1",
        "0",
        "-0",
        "",
        "null",
        None,
        *(str(2**n + d) for n in (53, 63) for d in (0, 1)),
    ]
    texts += [str(-(2**63)), str(2**64 - 1), "NA", "None", "1.10", "1.1", "1.000", "1.250", "t", "true"]
    assert len(set(keys(texts, reading_format=1))) == len(texts)
    respelt = {"1.0": "1", " 1": "1", "": None}
    assert keys(list(respelt)) == keys(list(respelt.values()))
    assert len(set(keys(texts))) == len(texts) - len(respelt)


@given(st.integers(-(2**63), 2**64 - 1) | st.integers(-100, 100) | st.integers(10**18 - 2, 10**18 + 2))
def test_an_id_is_the_same_in_every_type(number):
    expected = keys([str(number), None])
    kinds = {pa.int8(): 2**7, pa.int32(): 2**31, pa.int64(): 2**63, pa.float32(): 2**24, pa.float64(): 2**53}
    for kind in [kind for kind, limit in kinds.items() if -limit <= number < limit] + [pa.uint64()] * (number >= 0):
        assert keys([number, None], kind) == expected
    assert keys([Decimal(number), None], pa.decimal128(38, 0)) == expected
    assert keys([str(number), None], pa.dictionary(pa.int32(), pa.string())) == expected


@pytest.mark.parametrize("in_pieces", [False, True])
def test_counts_are_samples_that_contain_the_id(tmp_path, monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(chunk, "CHUNK_VALUES", 500)
        monkeypatch.setattr(tally, "_MERGE_KEYS", 40)
    table = changed(rows(300, items=200), weight=[0.0, 1, 2] * 100)
    encoding = prepared(tmp_path, train=table).encoding
    kept = [row for row in table.to_pylist() if row["weight"]]
    held = {
        "item": [keys([row["item"], *row["clicked"][-12:], *row["bought"]]) for row in kept],
        "tags": [keys(row["tags"], pa.int64()) for row in kept],
        "words": [[key % 11 for key in keys(row["words"], pa.int64())] for row in kept],
    }
    for feature, samples in held.items():
        expected, found = Counter(key for sample in samples for key in set(sample)), encoding.vocabularies[feature]
        assert found.counts[found.rows(np.array(list(expected), np.uint64))].tolist() == list(expected.values())
        assert len(found) == (11 if feature == "words" else len(expected) + 1)


def test_only_training_rows_shape_the_encoding(tmp_path):
    strange = changed(rows(20), item=range(1000, 1020), price=[1e9, None] * 10)
    data, usual = prepared(tmp_path / "a", valid=strange, test=strange), prepared(tmp_path / "b")
    assert data.digests()["train"] == usual.digests()["train"]
    valid, train = data.splits["valid"].samples, data.splits["train"].samples
    assert (valid.ids["item"] == vocabulary.UNSEEN).all()
    assert valid.numbers[:2].tolist() == [[10, 0], [0, 1]]
    assert (train.numbers[:, 0].mean(), train.numbers[:, 0].std()) == pytest.approx((0, 1), abs=1e-5)


def test_min_count_folds_rare_ids_into_the_unseen_row(tmp_path):
    table = changed(rows(100), tags=[[1, 1000 + i] for i in range(100)])
    tags = prepared(tmp_path, {"features.tags.min_count": 2}, train=table).encoding.vocabularies["tags"]
    assert tags.counts.tolist() == [100, 100]


def test_popular_ids_spread_over_the_rows(tmp_path):
    item = (2000 ** np.random.default_rng(0).random(5000)).astype(int) + 100
    counts = (
        prepared(
            tmp_path,
            train=changed(
                rows(1).take([0] * 5000),
                item=item,
                label=np.arange(5000) % 2,
                clicked=[[]] * 5000,
                clicked_category=[[]] * 5000,
                bought=[[]] * 5000,
            ),
        )
        .encoding.vocabularies["item"]
        .counts
    )
    assert all(0.15 < shard.sum() / counts.sum() < 0.35 for shard in np.array_split(counts, 4))


def test_the_result_is_the_same_however_the_rows_are_cut_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 4000)
    table = rows(400)
    whole = prepared(tmp_path / "whole", train=table).digests()
    (parts := tmp_path / "cut" / "parts").mkdir(parents=True)
    (parts / "_SUCCESS").touch()
    for i, (start, length) in enumerate([(0, 0), (0, 1), (1, 299), (300, 100)]):
        pq.write_table(table.slice(start, length), parts / f"{i}.parquet", row_group_size=64)
    for paths in ("parts", "parts/*.parquet", [f"file://{parts}/{i}.parquet" for i in range(4)]):
        assert prepared(tmp_path / "cut", {"data.train": paths}).digests() == whole


@pytest.mark.parametrize(("count", "batch_size", "ranks"), [(1, 8, 3), (1000, 256, 3), (1003, 1000, 4), (77, 1, 2)])
def test_each_row_is_used_once_an_epoch_whatever_the_ranks(tmp_path, monkeypatch, count, batch_size, ranks):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 9000)
    data = prepared(tmp_path, train=changed(rows(count), user=range(count)))
    loaders = [Loader(data, batch_size, 3, share) for share in (Share(), *(Share(r, ranks) for r in range(ranks)))]
    epochs = [[], []]
    for step in range(2 * loaders[0].steps_per_epoch):
        whole, *shares = (loader.batch(step).samples for loader in loaders)
        for part in (
            lambda s: s.group,
            lambda s: s.weight,
            lambda s: s.ids["item"],
            lambda s: s.bags["tags"].values["tags"],
        ):
            assert np.array_equal(np.concatenate([part(share) for share in shares]), part(whole))
        assert whole.weight.sum() == pytest.approx(1)
        epochs[step // loaders[0].steps_per_epoch] += whole.group.tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(keys(range(count)))
    assert count == 1 or epochs[0] != epochs[1]


def test_a_sorted_file_is_shuffled_well(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "_BLOCK_BYTES", 100_000)
    count = 20_000
    table = changed(
        rows(100).take(np.arange(count) % 100), label=np.arange(count) >= count / 2, user=np.arange(count) // 40
    )
    loader = Loader(prepared(tmp_path, train=table), 500, 0, Share())
    batches = [loader.batch(step).samples for step in range(loader.steps_per_epoch)]
    assert np.std([batch.label.mean() for batch in batches]) < 1.4 * 0.5 / 500**0.5
    assert np.mean([len(set(batch.group)) for batch in batches]) > 0.9 * 500 * (1 - np.exp(-1))


PEAK_MEMORY = """
import sys
from dinrec.inputs.loader import Loader, Share
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
loader = Loader(prepare(load_job(sys.argv[1])), 4096, 0, Share())
for step in range(loader.steps_per_epoch):
    loader.batch(step)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def test_peak_memory_stays_flat_at_ten_times_the_rows(tmp_path):
    block, peaks = rows(1000).take(np.arange(100_000) % 1000), []
    for blocks in (3, 30):
        job = write_job(tmp_path / str(blocks), train=pa.concat_tables([block] * blocks))
        peaks.append(int(command(sys.executable, "-c", PEAK_MEMORY, job, check=True).stdout))
    assert peaks[1] < 1.4 * peaks[0]


def test_the_cache_is_reused_until_the_data_changes(tmp_path):
    job = load_job(write_job(tmp_path), {"data.cache": "cache"})
    first = prepare(job).encoding.folder
    made = first.stat().st_mtime_ns
    assert prepare(job).encoding.folder.stat().st_mtime_ns == made
    pq.write_table(rows(7), tmp_path / "train.parquet")
    assert len(prepare(job).splits["train"]) == 7
    assert not first.exists()


def at_row_41(value, usual):
    return [usual] * 40 + [value] + [usual] * 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"label": at_row_41(None, 1)}, "column 'label', row 41: a label must be 0 or 1, found null"),
        ({"label": at_row_41(-1, 1)}, "column 'label', row 41: a label must be 0 or 1, found -1"),
        ({"label": at_row_41("maybe", "1")}, "column 'label', row 41: expected a number, found 'maybe'"),
        ({"price": at_row_41(np.inf, 1.0)}, "column 'price', row 41: a number must be finite"),
        ({"price": [[1.0]] * 50}, "column 'price': expected numbers"),
        ({"weight": at_row_41(-1, 1)}, "column 'weight', row 41: a weight must be"),
        ({"item": at_row_41(1.5, 1.0)}, "column 'item', row 41: an id stored as double must be a whole number"),
        ({"tags": at_row_41([1, 2.0**60], [1.0, 2.0])}, "column 'tags', row 41: an id stored as double"),
        ({"item": [[1]] * 50}, "column 'item': expected single ids"),
        ({"bought": range(50)}, "column 'bought': expected a list"),
        (
            {"clicked": at_row_41([1] * 21, [1] * 20), "clicked_category": [["a"] * 20] * 50},
            "column 'clicked_category', row 41: has 20 events but 'clicked' has 21",
        ),
    ],
)
def test_bad_values_are_named_by_file_column_and_row(tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(chunk, "CHUNK_VALUES", 400)
    with pytest.raises(UserError, match=f"valid.parquet: {message}"):
        prepared(tmp_path, valid=changed(rows(50), **damage))


def test_bad_files_are_named(tmp_path):
    with pytest.raises(UserError, match=r"test.parquet: column 'price' is missing; did you mean 'prices'"):
        prepared(tmp_path, test=rows(5).rename_columns({"price": "prices"}))
    with pytest.raises(UserError, match=r"data.train: .*train.parquet has no rows"):
        prepared(tmp_path, train=rows(0))
    with pytest.raises(UserError, match=r"nowhere.parquet: no such file"):
        prepared(tmp_path, {"data.valid": "nowhere.parquet"})
    job, path = load_job(write_job(tmp_path)), tmp_path / "train.parquet"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"train.parquet: .*truncated"):
        list(parse_files(files.find([str(path)]), job))
