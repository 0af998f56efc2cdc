"""A model knows its log's times, and a warm start keeps the earlier log."""

import shutil
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.fitting import Earlier
from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.prepare import prepare
from dinrec.inputs.reading.files import files_of
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.sources.events import carrying
from dinrec.trainer import evaluate, train
from jobs import START, clicks, log_job

NANOSECONDS = [START * 10**9 + step * 1_001_000_000 for step in range(30)]


def iso(ns):
    return f"{datetime.fromtimestamp(ns // 10**9, UTC):%Y-%m-%dT%H:%M:%S}.{ns % 10**9:09}Z"


SPELLINGS = {
    "seconds": lambda times: pa.array([ns // 1000 / 1e6 for ns in times]),
    "milliseconds": lambda times: pa.array([ns // 10**6 for ns in times]),
    "microseconds": lambda times: pa.array([ns // 10**3 for ns in times]),
    "nanoseconds": pa.array,
    "digits": lambda times: pa.array(list(map(str, times))),
    "text": lambda times: pa.array(list(map(iso, times))),
    "timestamps": lambda times: pa.array(times, pa.timestamp("ns")),
}


def one_user(times, name="time"):
    return pa.table({"user": [1] * len(times), "item": range(len(times)), name: times})


def samples_of(job, data, table):
    (samples,) = source_of(job).featurizer(data.encoding).rows(files_of(table))
    return samples.unshared()


def lengths(job, data, table):
    return samples_of(job, data, table).histories["events"].lengths.tolist()


def events_of(samples, field):
    history = samples.unshared().histories["events"]
    return [part.tolist() for part in np.split(history.values[field], history.offsets[1:-1])]


def rows_of(data, feature, ids):
    return data.encoding.rows(feature, keys_of(pa.array(ids, pa.int64()))).tolist()


@pytest.mark.parametrize("logged", SPELLINGS)
def test_a_row_sees_the_events_before_it_in_any_unit(tmp_path, logged):
    job = log_job(one_user(SPELLINGS[logged](NANOSECONDS)), tmp_path, ages=True)
    data = prepare(job)
    ages = events_of(samples_of(job, data, one_user(SPELLINGS[logged](NANOSECONDS))), "(age)")
    assert list(map(len, ages)) == list(range(30))
    for spell in SPELLINGS.values():
        assert events_of(samples_of(job, data, one_user(spell(NANOSECONDS))), "(age)") == ages


@pytest.mark.parametrize("logged", ["nanoseconds", "digits", "text", "timestamps"])
def test_events_a_nanosecond_apart_keep_their_order(tmp_path, logged):
    times = [START * 10**9 + 990 + step for step in range(30)]
    job = log_job(one_user(SPELLINGS[logged](times)).take(list(range(29, -1, -1))), tmp_path, split="none")
    data = prepare(job)
    targets = data.splits["train"].take(np.arange(0, 58, 2))
    assert sorted(events_of(targets, "item"), key=len) == [rows_of(data, "item", range(n)) for n in range(1, 30)]
    for asked in ("nanoseconds", "text"):
        assert lengths(job, data, one_user(SPELLINGS[asked](times))) == list(range(30))


@pytest.mark.parametrize(
    ("logged", "asked", "message"),
    [
        (range(START, START + 9), 20231114, r"times are seconds since 1970, from 1700000000 .*\(2023-11-14"),
        (range(9), START, "times are plain numbers, from 0 to 8"),
        (range(9), "2023-11-14", "times are plain numbers"),
    ],
)
def test_a_time_that_the_log_cannot_have_is_refused(tmp_path, logged, asked, message):
    job = log_job(one_user(logged), tmp_path)
    with pytest.raises(UserError, match=message):
        lengths(job, prepare(job), one_user([asked]))


def test_a_log_in_two_units_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"mixes seconds .* with milliseconds"):
        prepare(log_job(one_user([START, START + 1, START + 2, 1000 * START + 5000]), tmp_path))


def test_times_under_another_name_are_refused_and_other_columns_are_not(tmp_path):
    job = log_job(one_user(SPELLINGS["milliseconds"](NANOSECONDS)), tmp_path)
    data = prepare(job)
    for spell in SPELLINGS.values():
        with pytest.raises(UserError, match="no column 'time', but 'seen' holds times"):
            lengths(job, data, one_user(spell(NANOSECONDS), "seen"))
    for other in ([4.5], ["a title"], [[1, 2]], [None], ["1999-01-01"], [True]):
        assert lengths(job, data, one_user(other, "seen")) == [30]


def test_a_given_history_is_sorted_and_cut_at_each_candidates_time(tmp_path):
    times = [START + step**2 for step in range(12)]
    job = log_job(one_user(times), tmp_path, ages=True, max_length=4)
    data, order = prepare(job), np.random.default_rng(0).permutation(12).tolist()
    requests, history = source_of(job).featurizer(data.encoding), {"item": order, "time": [times[i] for i in order]}
    asked = [times[9], times[2], times[2] + 1, START]
    samples = requests.request(history, [{"item": 3, "time": 1000 * time} for time in asked], {})
    seen = [[i for i in range(12) if times[i] < time][-4:] for time in asked]
    assert events_of(samples, "item") == [rows_of(data, "item", items) for items in seen]
    ages = [[int(1 + 2 * np.log2(1 + t - times[i])) for i in items] for t, items in zip(asked, seen, strict=True)]
    assert events_of(samples, "(age)") == ages
    assert events_of(requests.request({"item": [], "time": []}, [{"item": 3, "time": START}], {}), "item") == [[]]
    for given in (history, None):  # without a time, ages count from the log's end
        assert events_of(requests.request(given, [{"item": 3}], {"user": 1}), "(age)") == [[12, 11, 9, 1]]


def day(number, users, items):
    random = np.random.default_rng(number)
    pairs = zip(random.choice(users, 150).tolist(), random.choice(items, 150).tolist(), strict=True)
    return [
        {"user": u, "item": i, "category": i % 7, "price": i / 2, "tags": [i, 1], "time": START + 1000 * number + t}
        for t, (u, i) in enumerate(pairs)
    ]


@pytest.mark.parametrize("cumulative", [False, True])
def test_a_warm_start_keeps_earlier_users_and_items(tmp_path, monkeypatch, cumulative):
    monkeypatch.setattr(carrying, "_EVENTS_PER_BLOCK", 20)
    monday, tuesday = day(0, range(12), range(30)), day(1, range(6, 20), range(20, 50))
    more = {"features": {"price": {"kind": "number"}, "tags": {"kind": "bag"}}}
    keys = {"item_features": ["category", "price", "tags"], "split": "none", "max_length": 15}
    first = prepare(job := log_job(monday, tmp_path, more, **keys))
    job = log_job(monday * cumulative + tuesday, tmp_path, more, **keys)
    data = prepare(job, Earlier(first.encoding, "monday"))

    def history(user, time):
        return [event["item"] for event in monday + tuesday if event["user"] == user and event["time"] < time][-15:]

    asked = pa.table({"user": range(20), "item": [event["item"] for event in monday[:20]]})
    samples, before, items = samples_of(job, data, asked), samples_of(job, first, asked), asked["item"].to_pylist()
    histories = [history(user, np.inf) for user in range(20)]
    assert events_of(samples, "item") == [rows_of(data, "item", ids) for ids in histories]
    assert events_of(samples, "category") == [rows_of(data, "category", [i % 7 for i in ids]) for ids in histories]
    assert samples.ids["category"].tolist() == rows_of(data, "category", [item % 7 for item in items])
    assert samples.bags["tags"].values["tags"].tolist() == rows_of(data, "tags", [t for i in items for t in (i, 1)])
    assert samples.numbers.tolist() == before.numbers.tolist()

    log, split = monday * cumulative + tuesday, data.splits["train"]
    targets = [event for i, event in enumerate(log) if event["user"] in {e["user"] for e in log[:i]}]
    expected = [rows_of(data, "item", history(event["user"], event["time"])) for event in targets]
    assert sorted(events_of(split.take(np.arange(0, len(split), 2)), "item")) == sorted(expected)
    assert set(split.take(np.arange(len(split))).ids["item"]) <= set(rows_of(data, "item", [e["item"] for e in log]))

    in_milliseconds = [event | {"time": 1000 * event["time"]} for event in tuesday]
    with pytest.raises(UserError, match="are seconds since 1970, and this log's are milliseconds"):
        prepare(log_job(in_milliseconds, tmp_path, more, **keys), Earlier(first.encoding, "monday"))


def test_a_warm_started_run_needs_neither_the_earlier_run_nor_the_cache(tmp_path):
    def job(events, **settings):
        return log_job(events, tmp_path, {"train": {"epochs": 1, "batch_size": 200} | settings})

    events = clicks()
    train(job(events[:300]), tmp_path / "monday")
    result = train(job(events[300:], warm_start=tmp_path / "monday", max_steps=1), tmp_path / "tuesday")
    for gone in ("monday", "cache"):
        shutil.rmtree(tmp_path / gone)
        assert evaluate(tmp_path / "tuesday") == pytest.approx(result["test"])
    assert train(job(events[300:], warm_start=tmp_path / "monday"), tmp_path / "tuesday")["train"]["resumed_from"] == 1
    with pytest.raises(UserError, match="rows changed"):
        train(job(events[310:], warm_start=tmp_path / "monday"), tmp_path / "tuesday")
