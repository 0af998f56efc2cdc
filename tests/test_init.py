"""`dinrec init` and `dinrec prepare`."""

import tomllib

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.draft import Hints
from dinrec.inputs.guess.job import guess_job
from dinrec.trainer import load_job, train
from jobs import command, rows


def guessed(path, **hints):
    """The job's settings, once it has trained from another folder."""
    (folder := path.parent / "else" / "where").mkdir(parents=True)
    (folder / "job.toml").write_text(text := guess_job(str(path), Hints(**hints)))
    assert train(load_job(folder / "job.toml", {"train.max_steps": 1}), folder / "run")["train"]["steps"] == 1
    return tomllib.loads(text)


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


def test_impression_rows(tmp_path):
    for split in ("train", "test"):
        pq.write_table(rows(300).rename_columns({"price": 'the "price"\n'}), tmp_path / f"{split}.parquet")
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


def test_the_commands(tmp_path, log):
    log.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "job.toml").write_text(command("dinrec", "init", "log.csv", cwd=tmp_path, check=True).stdout)
    hashed = ["--set", "features.itemId={kind='id', hash=1}"]
    shown = command("dinrec", "prepare", tmp_path / "job.toml", *hashed, check=True).stdout
    assert f"{2 * 30 * 17:,}" in shown
    assert "99.6" in shown, "all ids but one collide"
