"""Event logs, against a slow and obvious sample builder."""

import tempfile
from collections import Counter
from datetime import date

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.loader import Loader, Share, held_out
from dinrec.inputs.prepare import prepare
from dinrec.inputs.sources.events import sorting
from dinrec.trainer import evaluate, predict, train
from jobs import START, clicks, last_checkpoint, log_job
from ranks import on_ranks

SMALL = {
    "model": {"dim": 8, "attention_layers": [8], "head_layers": [8]},
    "train": {"epochs": 2, "batch_size": 64, "bf16": False},
}


def rows_of(data, feature, values):
    return tuple(
        data.encoding.rows(feature, keys_of(pa.array(values, pa.int64() if feature != "kind" else "str"))).tolist()
    )


def slow_samples(events, split, max_length, labelled, targets):
    """For each split, (target, history) pairs."""
    found = {"train": [], "valid": [], "test": []}
    for user in {event["user"] for event in events}:
        mine = sorted((event for event in events if event["user"] == user), key=lambda event: event["time"])
        wanted = [event for event in mine if not targets or event["kind"] in targets]
        kept = [e for e in mine if not labelled or e["label"] or (targets and e["kind"] not in targets)]
        pairs = [(target, [e for e in kept if e["time"] < target["time"]][-max_length:]) for target in wanted]
        pairs = [pair for pair in pairs if labelled or pair[1]]
        cuts = sorted({target["time"] for target, _ in pairs})[-2:] if split == "last" else split
        for pair in pairs:
            period = 2 - sum(pair[0]["time"] < cut for cut in cuts)
            found[list(found)[period]].append(pair)
    return found


event = st.fixed_dictionaries(
    {
        "user": st.integers(0, 3),
        "item": st.integers(0, 9),
        "time": st.integers(START, START + 12),
        "kind": st.sampled_from("ab"),
        "label": st.integers(0, 1),
        "hour": st.integers(0, 2),
    }
)


@settings(max_examples=60)
@given(st.lists(event, min_size=12, max_size=50), st.booleans(), st.booleans(), st.booleans(), st.integers(1, 6))
def test_samples_and_counts_match_a_slow_builder(events, by_date, labelled, some_targets, max_length):
    anchors = [{"user": 9, "item": t % 3, "time": START + t, "kind": "a", "label": 1, "hour": 0} for t in range(13)]
    events = [e | {"category": e["item"] % 3} for e in events + anchors]
    split, targets = [START + 8, START + 10] if by_date else "last", ["a"] if some_targets else None
    keys = {"item_features": ["category"], "behaviour": "kind", "label": "label" if labelled else None}
    keys["accept"] = "ignored_label:label"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "BLOCK_EVENTS", 7)
        more = {"features": {"hour": {"kind": "id"}}}
        data = prepare(log_job(events, folder, more, split=split, targets=targets, max_length=max_length, **keys))
    expected, fields = slow_samples(events, split, max_length, labelled, targets), ("item", "category", "kind")
    for name, pairs in expected.items():
        samples = data.splits[name].take(np.arange(0, len(data.splits[name]), 1 if labelled else 2)).unshared()
        history = samples.histories["events"]
        actual = [
            (
                *((int(samples.ids[f][i]),) for f in ("item", "category", "hour")),
                *(tuple(history.values[f][history.offsets[i] : history.offsets[i + 1]].tolist()) for f in fields),
                int(samples.label[i]),
            )
            for i in range(len(samples))
        ]
        assert Counter(actual) == Counter(
            (
                *(rows_of(data, f, [target[f]]) for f in ("item", "category", "hour")),
                *(rows_of(data, f, [e[f] for e in before]) for f in fields),
                target["label"] if labelled else 1,
            )
            for target, before in pairs
        )
    if labelled:
        for feature in ("item", "category"):
            counts = Counter(v for target, before in expected["train"] for v in {e[feature] for e in (target, *before)})
            found = data.encoding.vocabularies[feature]
            assert found.counts[list(rows_of(data, feature, list(counts)))].tolist() == list(counts.values())
            assert len(found) == len(counts) + 1


@pytest.mark.parametrize("sampling", ["uniform", "popularity"])
def test_negatives_follow_their_weights_and_the_expected_counts(tmp_path, sampling):
    events = [
        {"user": u, "item": i, "time": t}
        for u, items in enumerate([[0, 1, 0], [2, 3, 3, 3, 3], [4, 0]])
        for t, i in enumerate(items)
    ]
    data = prepare(log_job(events, tmp_path, split="none", negatives=3, sampling=sampling))
    split, rows = data.splits["train"], rows_of(data, "item", range(5))
    drawn, contained, epochs = Counter(), np.zeros(6), 1500
    for draw in range(epochs):
        samples = split.take(np.arange(len(split)), draw).unshared()
        contained += samples.containing("item", 6)
        first_user = samples.histories["events"].values["item"][samples.histories["events"].offsets[:-1]] == rows[0]
        drawn.update(samples.ids["item"][first_user & (samples.label == 0)].tolist())
    weights = np.array([2, 5, 2] if sampling == "popularity" else [1, 1, 1])
    assert set(drawn) == set(rows[2:])
    assert np.array([drawn[row] for row in rows[2:]]) / drawn.total() == pytest.approx(
        weights / weights.sum(), abs=0.02
    )
    assert data.encoding.vocabularies["item"].counts[1:] == pytest.approx(contained[1:] / epochs, rel=0.03)


def test_negatives_are_fresh_for_training_and_fixed_for_the_rest(tmp_path):
    data = prepare(log_job(clicks(), tmp_path))
    loader = Loader(data, 10_000, 0, Share())
    first, second = (loader.batch(step).samples for step in (0, 1))
    assert len(first.histories["events"].lengths) * 2 == len(first), "a target and its negative share a history"
    assert sorted(first.ids["item"][first.label == 0]) != sorted(second.ids["item"][second.label == 0])
    same, again, other = (next(held_out(data.splits["test"], seed)).ids["item"].tolist() for seed in (0, 0, 1))
    assert same == again != other


def test_under_a_date_split_negatives_avoid_only_what_was_touched_by_then(tmp_path):
    timeline = {0: [(0, 0), (1, 1), (2, 5), (3, 9)], 1: [(2, 0), (3, 1), (4, 9)]}
    events = [{"user": user, "item": item, "time": time} for user, pairs in timeline.items() for item, time in pairs]
    data = prepare(log_job(events, tmp_path, split=[4, 8], negatives=50))
    item_of = dict(zip(rows_of(data, "item", range(5)), range(5), strict=True))
    found = {}
    for name, split in data.splits.items():
        samples = split.take(np.arange(len(split))).unshared()
        history = samples.histories["events"]
        first_user = history.values["item"][history.offsets[:-1]] == rows_of(data, "item", [0])[0]
        found[name] = {item_of[row] for row in samples.ids["item"][first_user & (samples.label == 0)]}
    assert found == {"train": {2, 3}, "valid": {3, 4}, "test": {4}}


def test_sampling_ends_when_a_user_has_touched_everything(tmp_path):
    events = [{"user": user, "item": t % (5 - 3 * user), "time": t} for user in (0, 1) for t in range(6)]
    result = train(log_job(events, tmp_path, SMALL), tmp_path / "run")
    assert result["test"]["rows"] == 3
    assert np.isfinite(result["test"]["logloss"])


def test_changing_later_events_changes_no_earlier_sample(tmp_path):
    def training_targets(events):
        data = prepare(
            log_job(events, tmp_path, item_features=["category"], split=START + 500, ages=True, behaviour="kind")
        )
        samples = data.splits["train"].take(np.arange(0, len(data.splits["train"]), 2))
        return [array.tolist() for array in (*samples.ids.values(), *samples.histories["events"].values.values())]

    events = clicks()
    later = [event | {"item": event["item"] + 7, "category": 99, "kind": "c"} for event in events[500:]]
    assert training_targets(events) == training_targets(events[:500] + later)


def test_ages_count_from_the_target(tmp_path):
    events = [{"user": 0, "item": i, "time": START + t, "label": 1} for i, t in enumerate([0, 1020, 1023, 1024])]
    samples = prepare(log_job(events, tmp_path, ages=True, label="label")).splits["test"].take(np.arange(1))
    assert samples.histories["events"].values["(age)"].tolist() == [21, 5, 3]


@pytest.fixture(scope="module")
def rich_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    items = "\n".join(f"{item},{item / 10},t{item % 3}|t{item % 5}" for item in range(5, 110))
    (folder / "items.csv").write_text(f"Item,price,tags\n{items}\n")
    features = {
        "price": {"kind": "number"},
        "tags": {"kind": "bag"},
        "hour": {"kind": "number"},
        "user": {"kind": "id", "hash": 5},
    }
    keys = {
        "items": str(folder / "items.csv"),
        "item_features": ["category", "price", "tags"],
        "behaviour": "kind",
        "ages": True,
    }
    return log_job(
        clicks(), folder, SMALL | {"features": features, "model": SMALL["model"] | {"name": "dpn"}}, negatives=2, **keys
    )


def test_ranks_train_the_same_on_a_log(rich_job, tmp_path):
    one, (three, *_) = train(rich_job, tmp_path / "one"), on_ranks(3, train, rich_job, tmp_path / "three")
    assert_close(last_checkpoint(tmp_path / "three"), last_checkpoint(tmp_path / "one"), atol=5e-4, rtol=1e-3)
    assert three["test"] == pytest.approx(one["test"], abs=3e-3)
    assert evaluate(tmp_path / "one") == pytest.approx(one["test"])


def test_given_users_and_candidates_score_as_the_logs_own_samples_do(tmp_path):
    events = [event | {"label": int(event["item"] % 8 < 4)} for event in clicks()]
    more = SMALL | {"features": {"hour": {"kind": "number"}}}
    job = log_job(events, tmp_path, more, label="label", item_features=["category"], split=START + 600)
    expected = train(job, tmp_path / "run")["test"]
    (tmp_path / "log.parquet").unlink()
    assert evaluate(tmp_path / "run", pa.Table.from_pylist(events[600:])) == pytest.approx(expected, abs=1e-6)

    def score(**row):
        return predict(tmp_path / "run", pa.Table.from_pylist([{"hour": 3} | row]))[0]

    assert sum(event["label"] for event in events if event["user"] == 2)
    assert score(user=2, item=5) == score(user=2, item=5, time=START + 9999) != score(user=2, item=5, time=START)
    assert score(user=2, item=5, time=START) == score(user="nobody", item=5)
    assert score(user=2, item="new", category=1) != score(user=2, item="new", category=2)


def test_a_log_is_learnt_and_a_random_one_is_not(tmp_path):
    events, random = clicks(400), np.random.default_rng(1)
    noise = [event | {"item": (item := int(random.integers(100))), "category": item % 4} for event in events]
    more = {"train": {"epochs": 3, "batch_size": 256}}
    real, null = (
        train(
            log_job(log, tmp_path, more, item_features=["category"], split=[START + 3000, START + 3500]),
            tmp_path / name,
        )
        for name, log in (("real", events), ("null", noise))
    )
    assert real["test"]["auc"] > 0.85
    # Only a positive can repeat an item of its history, which about one in twelve does.
    assert null["test"]["auc"] == pytest.approx(0.52, abs=0.04)


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"user": None}, {}, "column 'user', row 4: every event needs one"),
        ({"time": None}, {}, "column 'time', row 4: every event needs a time"),
        ({}, {"split": date(2020, 1, 1)}, "within the log's times, which run from .* 2023-11-14"),
        ({}, {"split": "lsat"}, "'lsat' is no date"),
        ({}, {"behaviour": "kind", "targets": ["a", "buy"]}, "no event has 'buy'"),
        ({}, {"user": "time", "time": None}, "no event is left to train on"),
        ({}, {"item_features": ["categroy"]}, "did you mean 'category'"),
        (
            {},
            {"items": pa.table({"item": [1, 2, 2], "size": [1, 2, 3]}), "item_features": ["size"]},
            "row 2: an item is in",
        ),
        ({}, {"label": "hour", "negatives": 2}, "has its own negatives"),
    ],
)
def test_mistakes_are_named(tmp_path, change, keys, message):
    events = clicks(5)
    events[3] |= change
    with pytest.raises(UserError, match=message):
        prepare(log_job(events, tmp_path, **keys))
