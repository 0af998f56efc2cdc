"""Data that can't be right is refused, with its evidence and a way to accept it. Data that is right passes."""

import json
import re
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import prepare
from dinrec.launch.clicks import write_click_job
from dinrec.serving import Scorer
from dinrec.trainer import evaluate, export, load_job, predict, train
from dinrec.trainer.run.folder import Run
from jobs import START, log_job, rows, write_job

ID, NUMBER, BAG = ({"kind": kind} for kind in ("id", "number", "bag"))
SMALL = {"model": {"name": "base", "dim": 4, "head_layers": [4]}, "train": {"epochs": 1, "compile": False}}


def impressions(count=600, seed=0, items=80):
    """Columns whose labels are random."""
    random = np.random.default_rng(seed)
    return {
        "user": random.integers(60, size=count),
        "item": random.integers(1, items, size=count),
        "past": [random.integers(1, items, size=n).tolist() for n in random.integers(1, 9, size=count)],
        "label": (random.random(count) < 0.3).astype(int),
    }


def rows_job(folder, columns, features=None, history=None, **keys):
    tables = {name: pa.table(keys.pop(name)) for name in ("valid", "test") if name in keys}
    data = {"train": pa.table(columns), "label": "label", "cache": str(folder / "cache"), **tables, **keys}
    histories = {"past": {"columns": {"past": "item"}} | (history or {})}
    return load_job({"data": data, "features": {"item": ID} | (features or {}), "histories": histories} | SMALL)


def refusal(job):
    """The message and what it says to accept, which must then let the job pass."""
    with pytest.raises(UserError, match="If the data is right as it is") as caught:
        prepare(job)
    names = json.loads(re.search(r"\.accept = (\[.*\])", str(caught.value))[1])
    assert len(prepare(job.with_source(accept=names)).splits["train"])
    return str(caught.value), names


def padded(columns, length=8, pad=0, front=False):
    fills = [[pad] * (length - len(past)) for past in columns["past"]]
    return columns | {"past": [f + past if front else past + f for f, past in zip(fills, columns["past"], strict=True)]}


def respelt(columns):
    return columns | {"past": [[f"item_{i}" for i in past] for past in columns["past"]]}


@pytest.mark.parametrize("how", [{}, {"front": True}, {"pad": -1}, {"pad": None}, {"pad": 7}, {"length": 200}], ids=str)
@pytest.mark.parametrize("feature", [ID, ID | {"hash": 1000}])
def test_padding_is_refused(tmp_path, how, feature):
    message, names = refusal(rows_job(tmp_path, padded(impressions(), **how), {"item": feature}))
    assert "padding:past" in names
    assert "'past' is padded" in message


def test_long_histories_with_natural_runs_pass(tmp_path):
    random, columns = np.random.default_rng(0), impressions()
    binges = np.repeat(random.zipf(1.5, 4000) % 80, random.integers(1, 6, 4000))
    columns["past"] = [binges[start : start + 20].tolist() for start in random.integers(4000, size=600)]
    columns |= {"age": np.zeros(600, int), "ages": [[2] * n + [1] * (20 - n) for n in random.integers(20, size=600)]}
    job = rows_job(tmp_path, columns, {"age": ID}, {"columns": {"past": "item", "ages": "age"}})
    assert len(prepare(job).splits["train"]) == 600


@pytest.mark.parametrize("feature", [ID, ID | {"hash": 100_000}])
def test_a_history_of_other_ids_is_refused(tmp_path, feature):
    message, names = refusal(rows_job(tmp_path, respelt(impressions()), {"item": feature}))
    assert names == ["foreign_ids:past"]
    assert "0 of 79 of its ids are among the 79 of the candidates" in message


def test_a_history_that_is_paired_with_the_wrong_feature_is_refused(tmp_path):
    columns = impressions(items=300)
    columns |= {"genre": columns["item"] % 12, "past": [[i % 12 for i in past] for past in columns["past"]]}
    message, _ = refusal(rows_job(tmp_path, columns, {"genre": ID}))
    assert "100% in common with 'genre'" in message


def test_held_out_histories_are_checked_too(tmp_path):
    job = rows_job(tmp_path, impressions(), valid=padded(impressions(seed=1)), test=respelt(impressions(seed=2)))
    assert refusal(job)[1] == ["padding:past", "foreign_ids:past"]


def test_a_catalogue_too_large_for_ids_to_repeat_passes(tmp_path):
    job = rows_job(tmp_path, impressions(items=10**12), valid=impressions(seed=1, items=10**12))
    assert len(prepare(job).splits["valid"]) == 600


LEAKS = {
    "complement": (ID, lambda y, random: 1 - y),
    "rare second label": (ID, lambda y, random: y * (random.random(len(y)) < 0.15)),
    "seconds read": (NUMBER, lambda y, random: y * (random.random(len(y)) < 0.5) * random.lognormal(size=len(y))),
    "missing unless clicked": (NUMBER, lambda y, random: np.where(y, random.normal(size=len(y)), np.nan)),
    "order id": (ID, lambda y, random: y * np.arange(len(y))),
    "basket": (BAG, lambda y, random: [random.integers(99, size=2 * n).tolist() for n in y]),
    "one tag": (BAG, lambda y, random: [[*random.integers(50, size=4), *[99] * n] for n in y]),
    "nearly separating": (NUMBER, lambda y, random: random.normal(size=len(y)) - 4 * y),
    "in a band": (NUMBER, lambda y, random: (random.random(len(y)) + 2 - 2 * y) * random.choice([-1, 1], len(y))),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_a_feature_that_gives_the_label_away_is_refused(tmp_path, leak):
    columns, (kind, make) = impressions(), LEAKS[leak]
    columns["after"] = make(columns["label"], np.random.default_rng(1))
    assert refusal(rows_job(tmp_path, columns, {"user": ID, "after": kind}))[1] == ["leak:after"]
    events = pa.table({name: columns[name] for name in ("user", "item", "label", "after")} | {"time": np.arange(600)})
    assert refusal(log_job(events, tmp_path, {"features": {"after": kind}}, label="label"))[1] == ["leak:after"]


def test_the_auc_of_a_leak_is_scikit_learns(tmp_path):
    columns = impressions()
    columns["after"] = np.random.default_rng(1).normal(size=600) + 3.2 * columns["label"]
    message, _ = refusal(rows_job(tmp_path, columns, {"after": NUMBER}))
    assert f"AUC of {roc_auc_score(columns['label'], columns['after']):.3f} on 600" in message


HISTORY_LEAKS = {
    "last event": lambda past, item, y: past + [item] * y,
    "first event": lambda past, item, y: [item] * y + past,
    "the length of": lambda past, item, y: past * y,
}


@pytest.mark.parametrize("leak", HISTORY_LEAKS)
def test_a_history_that_was_written_after_the_click_is_refused(tmp_path, leak):
    columns = impressions()
    columns["past"] = list(map(HISTORY_LEAKS[leak], columns["past"], columns["item"], columns["label"]))
    message, names = refusal(rows_job(tmp_path, columns))
    assert names == ["leak:past"]
    assert leak in message


def test_a_list_of_all_a_users_clicks_is_refused_but_a_taste_for_repeats_passes(tmp_path):
    columns = impressions(items=1000)
    user, item, label = columns["user"], columns["item"], columns["label"]
    joined = columns | {"past": [item[(user == own) & (label == 1)].tolist() for own in user]}
    assert "which several rows share" in refusal(rows_job(tmp_path, joined))[0]
    repeats = [[*past, own if y else 1, *past] for past, own, y in zip(columns["past"], item, label, strict=True)]
    assert len(prepare(rows_job(tmp_path, columns | {"past": repeats})).splits["train"]) == 600


@pytest.mark.parametrize("owner", ["user", "item"])
@pytest.mark.parametrize("group", [None, "user"])
def test_a_label_that_follows_from_an_own_id_passes(tmp_path, owner, group):
    columns = impressions()
    columns |= {"label": columns[owner] % 2, "attribute": columns[owner] % 4, "visitor_key": columns["user"]}
    if owner == "user":
        columns["past"] = [past * y for past, y in zip(columns["past"], columns["label"], strict=True)]
    job = rows_job(tmp_path, columns, {"visitor_key": ID, "attribute": ID}, group=group)
    assert len(prepare(job).splits["train"]) == 600


def test_strong_features_pass(tmp_path):
    random, columns = np.random.default_rng(1), impressions(20_000)
    label = columns["label"] = (random.random(20_000) < 0.01).astype(int)
    columns |= {"score": random.normal(size=20_000) + 2 * label, "cart": random.random(20_000) < 0.002 + 0.3 * label}
    job = rows_job(tmp_path, columns | {"row": np.arange(20_000)}, {"score": NUMBER, "cart": ID, "row": ID})
    assert len(prepare(job).splits["train"]) == 20_000


def log_of(count=600, **more):
    columns = impressions(count)
    return {"user": columns["user"], "item": columns["item"], "time": START + np.arange(count)} | more


@pytest.mark.parametrize(("kind", "noise"), [(ID, 0), (NUMBER, 0), (NUMBER, 1)])
def test_an_items_column_is_refused_as_context(tmp_path, kind, noise):
    log = log_of(hour=np.arange(600) % 24)
    log |= {"price": log["item"] + noise * np.random.default_rng(1).random(600), "country": log["user"] % 5}
    more = {"features": {"price": kind, "hour": ID, "country": ID}}
    message, names = refusal(log_job(pa.table(log), tmp_path, more))
    assert names == ["leak:price"]
    assert "events.item_features" in message
    assert len(prepare(log_job(pa.table(log), tmp_path, more, item_features="price")).splits) == 3


@pytest.mark.parametrize(("name", "values"), [("is_click", [0, 0, 1]), ("Label", [-1, 1, 1]), ("clk", [True, False])])
def test_an_ignored_label_is_refused(tmp_path, name, values):
    log = log_of(**{name: np.resize(values, 600)})
    pa.table(log).to_pandas().to_csv(tmp_path / "log.csv.gz", index=False)
    for path in ("log.parquet", "log.csv.gz"):
        assert refusal(log_job(pa.table(log), tmp_path, path=str(tmp_path / path)))[1] == [f"ignored_label:{name}"]


def test_other_unused_columns_pass(tmp_path):
    log = log_of(label=np.ones(600), is_weekend=np.arange(600) % 2, click=np.arange(600) % 5, target=["web"] * 600)
    assert len(prepare(log_job(pa.table(log), tmp_path)).splits) == 3


def test_labels_of_one_class_are_refused(tmp_path):
    message, _ = refusal(rows_job(tmp_path, impressions() | {"label": np.ones(600)}))
    assert "'label' is 1 in all 600 train rows" in message
    message, _ = refusal(rows_job(tmp_path, impressions(), valid=impressions(50, 1) | {"label": np.zeros(50)}))
    assert "'label' is 0 in all 50 valid rows" in message
    columns = impressions()
    assert refusal(rows_job(tmp_path, columns | {"w": columns["label"]}, weight="w"))[1] == ["one_class:label"]
    assert refusal(log_job(pa.table(log_of(label=np.ones(600))), tmp_path, label="label"))[1] == ["one_class:label"]


@pytest.mark.parametrize("shared", [200, 30])
def test_held_out_rows_that_are_trained_on_are_refused(tmp_path, shared):
    valid = impressions(200, 1)
    both = pa.concat_tables([pa.table(impressions()), pa.table(valid)[:shared]])
    message, names = refusal(rows_job(tmp_path, both, valid=valid, test=impressions(200, 2), group="user"))
    assert names == ["overlap:valid"]
    assert f"{shared} of 200 rows" in message


@pytest.mark.parametrize("items", [3, 12, 40])
def test_held_out_rows_may_repeat_as_often_as_training_rows_do(tmp_path, items):
    def few_kinds(count, seed):
        columns = impressions(count, seed, items)
        return columns | {"past": [past[:1] for past in columns["past"]]}

    assert len(prepare(rows_job(tmp_path, few_kinds(2000, 0), valid=few_kinds(1000, 1))).splits["valid"]) == 1000


def test_a_split_that_leaves_too_little_is_refused(tmp_path):
    log = log_of(label=np.arange(600) % 2)
    lonely = pa.table(log | {"user": np.arange(600).clip(3)})
    message, names = refusal(log_job(lonely, tmp_path, label="label", split="last"))
    assert names[0] == "split:train"
    assert "only 2 of 600 events" in message
    assert len(prepare(log_job(lonely, tmp_path, label="label", split="none")).splits["train"]) == 600
    cuts = [START + 500.2, START + 500.4]
    assert refusal(log_job(pa.table(log), tmp_path, label="label", split=cuts))[1] == ["split:valid"]
    singles = pa.table(log | {"user": np.arange(600) // 5})
    assert "no GAUC" in refusal(log_job(singles, tmp_path, label="label", split="last"))[0]


def slates(days=10, users=20):
    """Each user sees a slate of four items a day. `slate` numbers them in time order."""
    slate = np.repeat(np.arange(days * users), 4)
    random = np.random.default_rng(0)
    columns = {"user": slate % users, "item": random.integers(50, size=len(slate)), "time": START + slate}
    return pa.table(columns | {"slate": slate, "label": np.resize([0, 1, 0, 0], len(slate))})


@pytest.mark.parametrize("split", ["last", "time", None])
def test_a_labelled_log_is_held_out_in_whole_slates(tmp_path, split):
    table, keys = slates(), {"split": split} if split else {}
    job = log_job(table.take(np.random.default_rng(0).permutation(800)), tmp_path, SMALL, label="label", **keys)
    assert job.events.split == (split or "time")
    data = prepare(job)
    for name, first in (("train", 0), ("valid", 160), ("test", 180)):
        assert len(data.splits[name]) == (640 if name == "train" else 80)
        lengths = data.splits[name].spans("events", np.arange(len(data.splits[name])))[1]
        assert lengths.min() == first // 20, "a day adds one click to each history"
    assert train(job, tmp_path / "run")["test"]["groups_left_out"] == 0


def test_a_split_by_time_keeps_coarse_times_whole(tmp_path):
    def job(days):
        return log_job(pa.table(log_of(label=np.arange(600) % 2) | {"time": days}), tmp_path, label="label")

    splits = prepare(job(np.repeat([1, 2, 3, 4], [100, 200, 50, 250]))).splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 300, "valid": 50, "test": 250}
    with pytest.raises(UserError, match="needs three different times"):
        prepare(job(np.arange(600) // 300))


def test_few_rows_give_no_false_alarm(tmp_path):
    for seed in range(40):
        count = 1 + seed % 20 * 2
        splits = {name: rows(count, 3 * seed + i) for i, name in enumerate(("train", "valid", "test"))}
        assert len(prepare(load_job(write_job(tmp_path / str(seed), **splits))).splits["train"]) == count


def test_the_demo_passes(tmp_path):
    assert len(prepare(load_job(write_click_job(tmp_path, 4000))).splits) == 3


def test_a_misspelt_finding_is_named(tmp_path):
    with pytest.raises(UserError, match=r"data\.accept.*CHECK:NAME"):
        rows_job(tmp_path, impressions(), accept="price")


def test_scored_files_are_checked_and_a_later_start_may_accept_more(tmp_path):
    run, good = tmp_path / "run", impressions(seed=1)
    train(rows_job(tmp_path, impressions()), run)
    export(run, tmp_path / "model")
    for bad, name in ((padded(good), "padding:past"), (respelt(good), "foreign_ids:past")):
        for score in (Scorer(tmp_path / "model").score, lambda t: predict(run, t), lambda t: evaluate(run, t)):
            with pytest.raises(UserError, match=name):
                score(pa.table(bad))
        assert len(Scorer(tmp_path / "model", accept=[name]).score(pa.table(bad))) == 600
    with pytest.raises(UserError, match="is 1 in all 600 evaluated rows"):
        evaluate(run, pa.table(good | {"label": np.ones(600)}))
    one_user = good | {"past": [[5] * 50] * 600}
    cold = respelt(good) | {"item": good["item"] + 1000}
    assert [len(predict(run, pa.table(columns))) for columns in (one_user, cold)] == [600, 600]
    assert train(rows_job(tmp_path, impressions(), accept="padding:past"), run)["train"]["resumed_from"] == 1
    assert len(predict(run, pa.table(padded(good)))) == 600


@pytest.mark.parametrize("kind", ["rows", "log"])
def test_a_run_from_before_the_checks_goes_on_whatever_they_say(tmp_path, kind):
    """Release 0.2 stored these: padded rows with a leak, and a log with a leak whose slates it cut apart."""
    with tarfile.open(Path(__file__).with_name("stored") / "unchecked.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / kind
    expected, run, job = json.loads((folder / "expected.json").read_text()), folder / "run", folder / "job.toml"
    with pytest.raises(UserError, match="leak:after"):
        prepare(load_job(job))
    with pytest.raises(UserError, match="leak:after"):
        train(load_job(job, {"train.warm_start": str(run)}), folder / "warm")
    measured = evaluate(run)
    assert (measured["rows"], measured["logloss"]) == pytest.approx((expected["rows"], expected["logloss"]), abs=1e-4)
    export(run, folder / "model", with_histories=True)
    scores = Scorer(folder / "model").score(pq.read_table(folder / "data.parquet"))
    assert scores == pytest.approx(expected["scores"], abs=1e-4)
    for steps in (3, 4):
        assert train(load_job(job, {"train.max_steps": steps}), run)["train"]["resumed_from"] == steps - 1
    assert Run(run).metrics()["test"]["rows"] == expected["rows"]
