"""`dinrec init` and `dinrec prepare`."""

import re
import tomllib
import zipfile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.hints import Hints
from dinrec.inputs.guess.job import guess_job
from dinrec.trainer import load_job, train
from jobs import clicks, command, rows


def guessed(path, **hints):
    """The job's settings, once it has trained from another folder."""
    text = guess_job(str(path), Hints(**hints))
    (folder := path.parent / "else" / "where").mkdir(parents=True)
    (folder / "job.toml").write_text(text)
    assert train(load_job(folder / "job.toml", {"train.max_steps": 1}), folder / "run")["train"]["steps"] == 1
    return tomllib.loads(text)


def drafted(table, path, **hints):
    """The job's settings for a frame, and the reason for each column that is left out."""
    table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path, index=False)
    text = guess_job(str(path), Hints(**hints))
    return tomllib.loads(text), dict(re.findall(r"^# (.*?) is left out: (.*)$", text, re.MULTILINE))


def kinds_of(job):
    return {name: feature["kind"] for name, feature in job.get("features", {}).items()}


def joined(lists, mark="^"):
    return [mark.join(map(str, each)) for each in lists]


@pytest.fixture
def shown():
    """Impression rows with random labels."""
    random = np.random.default_rng(1)
    lists = [random.integers(1, 40, random.integers(1, 7)) for _ in range(400)]
    item, label = random.integers(1, 40, 400), (random.random(400) < 0.3).astype(int)
    return pd.DataFrame({"label": label, "item_id": item, "hist_item_id": joined(lists)})


@pytest.fixture
def log():
    random = np.random.default_rng(0)
    item = random.integers(100, 400, size=600)
    return pd.DataFrame(
        {
            "userId": np.arange(600) // 20,
            "itemId": item,
            "shelf": item % 17,
            "action": random.choice(["view", "cart"], 600),
            "rating": random.integers(1, 10, 600) / 2,
            "when": 1_700_000_000 + random.integers(10**6, size=600),
        }
    )


def test_what_follows_both_the_user_and_the_item_describes_the_item(tmp_path):
    pd.DataFrame(clicks()).to_csv(tmp_path / "log.csv", index=False)
    job = guessed(tmp_path / "log.csv")
    assert job["events"]["item_features"] == ["category"]
    assert "category" not in kinds_of(job)


def test_impression_rows(tmp_path):
    for seed, split in enumerate(["train", "test"]):
        pq.write_table(rows(300, seed).rename_columns({"price": 'the "price"\n'}), tmp_path / f"{split}.parquet")
    job = guessed(tmp_path / "train.parquet")
    assert (job["data"]["label"], job["data"]["group"], job["data"]["test"]) == (
        "label",
        "user",
        f"{tmp_path}/test.parquet",
    )
    kinds = {name: feature["kind"] for name, feature in job["features"].items()}
    assert kinds.items() >= {"item": "id", "category": "id", 'the "price"\n': "number", "tags": "bag"}.items()
    histories = [history["columns"] for history in job["histories"].values()]
    assert histories == [{"clicked": "item", "clicked_category": "category"}, {"bought": "item"}]


def test_impression_rows_without_a_header(tmp_path):
    table = rows(200).select(["clicked", "clicked_category", "item", "category", "label"]).to_pandas()
    table.map(lambda cell: " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else cell).to_csv(
        tmp_path / "rows.txt", sep=";", header=False, index=False
    )
    job = guessed(tmp_path / "rows.txt")
    assert (job["data"]["label"], job["data"]["list_separator"]) == ("column_5", " ")
    assert job["histories"]["history"]["columns"] == {"column_1": "column_3", "column_2": "column_4"}


def test_a_log_with_its_side_table(tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    items = pd.DataFrame(
        {"ItemID": range(500), "title": [f"No. {i}" for i in range(500)], "genres": ["a|b", "c"] * 250}
    )
    items.to_csv(tmp_path / "items.csv", index=False)
    events = guessed(tmp_path / "log.csv")["events"]
    expected = {
        "user": "userId",
        "item": "itemId",
        "time": "when",
        "behaviour": "action",
        "item_features": ["shelf", "genres"],
    }
    assert events.items() >= (expected | {"items": f"{tmp_path}/items.csv"}).items()


def test_an_items_genres_may_be_in_the_log(tmp_path, log):
    log.assign(genres=[f"g{item % 3}|h{item % 5}" for item in log.itemId]).to_csv(tmp_path / "log.csv", index=False)
    assert "genres" in guessed(tmp_path / "log.csv")["events"]["item_features"]


def test_a_log_without_a_header(tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False, header=False)
    events = guessed(tmp_path / "log.csv")["events"]
    assert [events[role] for role in ("user", "item", "time")] == ["column_1", "column_2", "column_6"]


def test_a_labelled_log_keeps_its_context_and_drops_what_follows_the_click(tmp_path, log):
    log.assign(clicked=log.index % 3 == 0, price=log.itemId / 7).to_parquet(tmp_path / "log.parquet")
    job = guessed(tmp_path / "log.parquet")
    assert job["events"]["label"] == "clicked"
    assert job["features"] == {"action": {"kind": "id"}, "price": {"kind": "number"}}


def test_what_cant_be_told_names_its_flag(tmp_path, log):
    log.rename(columns={"userId": "who"}).to_csv(path := tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match="name it with --user, perhaps one of who"):
        guess_job(str(path), Hints())
    assert guessed(path, user="WHO")["events"]["user"] == "who"
    table = rows(50).rename_columns({"label": "a"})
    pq.write_table(table.append_column("b", table["a"]), path := tmp_path / "rows.parquet")
    with pytest.raises(UserError, match="name it with --label, perhaps one of a, b"):
        guess_job(str(path), Hints())


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("as_log", [False, True])
def test_what_is_known_only_afterwards_is_left_out_whatever_its_name(tmp_path, log, shown, suffix, as_log):
    random = np.random.default_rng(2)
    table = log.drop(columns=["rating", "shelf"]).assign(label=random.integers(10, size=600) // 7) if as_log else shown
    label, count = table.label, len(table)
    leaks = {
        "a": 1 - label,
        "b": label * (random.random(count) < 0.2),
        "c": pd.Series(random.lognormal(size=count)).where(label == 1),
        "d": random.normal(size=count) + 6 * label,
        "e": np.where(label, random.choice(["p", "q"], count), random.choice(["r", "s"], count)),
        "f": np.where((label == 0) & (random.random(count) < 0.3), "bored", "-"),
        "is_share": np.arange(count) == 5,
        "watch_ratio": random.random(count),
    }
    honest = {
        "position": random.integers(5, size=count),
        "is_weekend": random.random(count) < 0.3,
        "rare": np.arange(count) == label.argmax(),
        "score": random.normal(size=count) + label,
        "past_click_count": random.integers(9, size=count),
    }
    job, reasons = drafted(table.assign(**leaks, **honest), tmp_path / f"data{suffix}")
    assert reasons.keys() == leaks.keys()
    assert job["features"].keys() - {"item_id", "action"} == honest.keys()
    assert job.get("events", {}).get("split") == ("time" if as_log else None)


def test_a_list_of_this_requests_clicks_is_no_history(tmp_path, shown):
    clicked = [[item if label else item + 1, 77] for item, label in zip(shown.item_id, shown.label, strict=True)]
    slate = [[3, item, 9] for item in shown.item_id]
    job, reasons = drafted(shown.assign(clicked_items=clicked, items_inview=slate), tmp_path / "rows.parquet")
    assert [history["columns"] for history in job["histories"].values()] == [{"hist_item_id": "item_id"}]
    assert reasons.keys() == {"clicked_items", "items_inview"}


def test_every_column_of_a_log_and_of_its_items_is_accounted_for(tmp_path, log):
    facts = {name: log.itemId % size for size, name in enumerate(["colour", "maker", "fabric", "fit"], 3)}
    ids = np.arange(100, 400)
    items = pd.DataFrame({"itemId": ids, "price": ids * 3, "origin": ids % 7, "title": [f"No. {i}" for i in ids]})
    items.to_csv(tmp_path / "shop.item", sep="\t", index=False)
    table = log.assign(**facts, country=log.userId % 4, noise=np.arange(600) % 7)
    job, reasons = drafted(table, path := tmp_path / "shop.inter")
    assert job["events"]["item_features"] == ["shelf", *facts, "price", "origin"]
    assert kinds_of(job) == {"price": "number", "country": "id"}
    assert reasons.keys() == {"rating", "noise", "title of `items`"}
    assert guessed(path) == job
    items.drop(columns="itemId").to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(UserError, match="needs a header with the log's column 'itemId'"):
        guess_job(str(path), Hints(items=str(tmp_path / "other.csv")))


def test_amounts_codes_and_lists_of_numbers(tmp_path, shown):
    random = np.random.default_rng(3)
    lengths = shown.hist_item_id.str.count(r"\^") + 1
    table = shown.assign(
        x=random.lognormal(4, 1.5, 400).astype(int),
        tenure_days=random.integers(3000, size=400),
        z=random.permutation(5000)[random.zipf(1.3, 400) % 5000],
        shop=random.integers(10**5, size=400),
        vector=[str(random.normal(size=4).round(3).tolist()) for _ in range(400)],
        hist_time=joined(1_700_000_000 - 60 * np.arange(length) for length in lengths),
        hist_price=joined(random.integers(99, size=length) for length in lengths),
    )
    job, reasons = drafted(table, path := tmp_path / "rows.csv")
    assert kinds_of(job) == {"item_id": "id", "x": "number", "tenure_days": "number", "z": "id", "shop": "id"}
    assert reasons.keys() == {"vector", "hist_time", "hist_price"}
    assert "hist_time shows that these lists are newest first" in guess_job(str(path), Hints())
    long = shown.assign(hist_item_id=[np.arange(201)] * 400, hist_time=[1_700_000_000 - np.arange(201)] * 400)
    with pytest.raises(UserError, match=r"newest first.*Reverse the lists"):
        drafted(long, tmp_path / "long.parquet")


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("liked", [0, 0, 1], "--label, perhaps one of liked"),
        ("x", ["Y", "N", "N"], "--label, perhaps one of x"),
        ("x", [1, None, None], "--label, perhaps one of x"),
        ("label", [1, -1, -1], "row 2 .*must be 0 or 1, found '-1'"),
        ("click", [1, 0, None], "row 3 .*must be 0 or 1"),
    ],
)
def test_a_possible_label_is_never_passed_over(tmp_path, log, name, values, message):
    table = log.assign(**{name: values * 200})
    with pytest.raises(UserError, match=f"{message}.*--no-label"):
        drafted(table, tmp_path / "log.csv")
    job, reasons = drafted(table, tmp_path / "log.csv", no_label=True)
    assert "label" not in job["events"]
    assert name in reasons


def test_a_label_of_one_class(tmp_path, log, shown):
    job, reasons = drafted(log.assign(label=1), tmp_path / "log.csv")
    assert "label" not in job["events"]
    assert "negatives are sampled" in reasons["label"]
    ordered = pd.concat([log.assign(label=1)] * 34 + [log.assign(label=0)])
    assert drafted(ordered, tmp_path / "log.csv")[0]["events"]["label"] == "label"
    with pytest.raises(UserError, match="must bring their own negatives"):
        drafted(shown.assign(label=1), tmp_path / "rows.csv")


def test_impressions_among_the_behaviours_are_no_targets(tmp_path, log):
    job, _ = drafted(log.assign(action=["impression", "click", "impression"] * 200), tmp_path / "log.csv")
    assert job["events"]["targets"] == ["click"]


@pytest.mark.parametrize("name", ["user_feature_2", "user_group_id", "device_ip", "user_age"])
def test_an_attribute_is_not_the_user(tmp_path, log, name):
    with pytest.raises(UserError, match=r"name it with --user.*needs a history"):
        drafted(log.rename(columns={"userId": name}), tmp_path / "log.csv")


@pytest.mark.parametrize("name", ["user_id:token", "reviewerID", "hashed_user_id", "user_pseudo_id", "User"])
def test_a_users_usual_names(tmp_path, log, name):
    assert drafted(log.rename(columns={"userId": name}), tmp_path / "log.csv")[0]["events"]["user"] == name


@pytest.mark.parametrize("cell", ["", "unknown"])
def test_one_bad_time_does_not_fall_back_on_file_order(tmp_path, log, cell):
    table = log.astype({"when": str})
    table.loc[300, "when"] = cell
    with pytest.raises(UserError, match=r"'when', row 301 .*--ignore 'when'"):
        drafted(table, tmp_path / "log.csv")
    assert "time" not in drafted(table, tmp_path / "log.csv", ignore=["when"])[0]["events"]


def test_names_may_begin_with_digits(tmp_path, log):
    job, reasons = drafted(log.rename(columns={"rating": "7d_views", "shelf": "301"}), tmp_path / "log.csv")
    assert (job["events"]["item"], job["events"]["item_features"], list(reasons)) == ("itemId", ["301"], ["7d_views"])


def test_a_first_row_of_words_that_recur_is_data(tmp_path):
    (path := tmp_path / "log.csv").write_text(
        "".join(f"{user},{item}\n" for user in ("ann", "bo", "cy") for item in ("hat", "cup", "pen", "map"))
    )
    assert "first 12 rows" in guess_job(str(path), Hints())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,item,hist\n0,8,[5,1,8]\n1,2,[4,7,9]\n1,3,[2,6,1]\n", "line 2 has 5 columns instead of 3.*in quotes"),
        ("label,item,hist\n0,8,5,1,8\n1,2,4,7,9\n1,3,2,6\n", "line 2 has 5 columns instead of 3.*in quotes"),
        ("user item time\n1 2 3\n1 4 5\n", "only one column.*--separator"),
        ('{"session": 1, "events": [{"aid": 8, "ts": 1}]}\n', "every event a row of its own"),
        ("".join(f"{i}\tU{i}\tN1 N2\tN{i}-1 N{i + 1}-0\n" for i in range(20)), "'column_4' looks like a slate"),
        ('{"user": 1, "item": 2, "a": [4, 5, 6], "b": [5], "member": true}\n', "'a' looks like a slate"),
        ("label,I1,C1\n0,0.5,a\n1,0.7,b\n", "needs a history"),
        ("item_id,colour\n1,red\n2,blue\n", "pass this file as --items"),
        ("user,item,label\n1,1,0\n2,1,1\n3,2,0\n", "nearly every user has only one row"),
        ("label,item,click_seq\n0,1,item:3#cate:1\n1,3,item:1#cate:2\n", "packs several fields"),
        ("label,item,hist\n0,hat,cup pen\n1,cup,hat pen\n", "--list-separator"),
        ('label,item,hist,price\n0,1,1^2,"1,250"\n1,2,2^1,"3,500"\n', "--decimal"),
        ("label,item,hist,part\n0,1,1^2,train\n1,2,2^1,test\n", "marks some rows as held out"),
    ],
)
def test_a_dead_end_names_its_cause(tmp_path, text, message):
    (path := tmp_path / "data.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        guess_job(str(path), Hints())


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "valid.csv", "test.csv"),
        ("ab_test_train.csv", "ab_test_dev.csv", "ab_test_test.csv"),
        ("split=train/0.csv", "split=val/0.csv", "split=test/0.csv"),
        ("clicks.csv", "clicksValidation.csv", "testset.csv"),
    ],
)
def test_a_folders_held_out_files_are_not_trained_on(tmp_path, shown, names):
    for name in (*names, "README.md", "job.toml"):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(shown.to_csv(index=False) if name in names else "")
    data = tomllib.loads(guess_job(str(tmp_path / "data"), Hints()))["data"]
    assert [data[split] for split in ("train", "valid", "test")] == [f"{tmp_path}/data/{name}" for name in names]


def test_an_archive_with_splits_and_a_folder_of_different_tables(tmp_path, shown, log):
    with zipfile.ZipFile(path := tmp_path / "rows.zip", "w") as archive:
        archive.writestr("train.csv", shown[:300].to_csv(index=False))
        archive.writestr("test.csv", shown[300:].to_csv(index=False))
    assert guessed(path)["data"]["train"] == f"zip://train.csv::{path}"
    (folder := tmp_path / "data").mkdir()
    log.to_csv(folder / "log.csv", index=False)
    shown.to_csv(folder / "rows.csv", index=False)
    with pytest.raises(UserError, match=r"different columns.*log\.csv.*rows\.csv"):
        guess_job(str(folder), Hints())


def test_the_reading_flags_reach_the_job(tmp_path, log):
    log.assign(action='"vué').to_csv(tmp_path / "log.txt", sep="\x02", index=False, quoting=3, encoding="cp1252")
    flags = ["--separator", r"\x02", "--no-quoting", "--encoding", "cp1252", "--ignore", "shelf"]
    job = tomllib.loads(command("dinrec", "init", "log.txt", *flags, cwd=tmp_path, check=True).stdout)
    assert guessed(tmp_path / "log.txt", separator="\x02", quoting=False, encoding="cp1252", ignore=["shelf"]) == job


def test_the_commands(tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "job.toml").write_text(command("dinrec", "init", "log.csv", cwd=tmp_path, check=True).stdout)
    hashed = ["--set", "features.itemId={kind='id', hash=1}"]
    shown = command("dinrec", "prepare", tmp_path / "job.toml", *hashed, check=True).stdout
    assert f"{2 * 30 * 17:,}" in shown
    assert "99.6" in shown, "all ids but one collide"
