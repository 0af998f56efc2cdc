"""The accuracy tasks, made from public files that you have downloaded. docs/results.md says where they are."""

from collections.abc import Callable
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import patterns
from dinrec.trainer import Job, load_job

LONGEST = 50


def _one(folder: Path, name: str) -> Path:
    if not (found := sorted(folder.rglob(name))):
        raise SystemExit(f"{folder} has no file like {name}")
    return found[0]


def beauty(folder: Path) -> pd.DataFrame:
    """An item's last attribute is its category."""
    lines = pd.read_csv(_one(folder, "Beauty.txt*"), header=None)[0].str.split()
    log = pd.DataFrame({"user": lines.str[0], "item": lines.str[1:]}).explode("item").astype(int)
    attributes = pd.read_json(_one(folder, "Beauty_item2attributes.json*"), typ="series", convert_axes=False)
    return log.assign(category=log["item"].astype(str).map(attributes.str[-1]))


def movielens(folder: Path) -> pd.DataFrame:
    """A film's genres together are its category."""
    ratings, films = (pd.read_csv(_one(folder, f"{name}.csv*")) for name in ("ratings", "movies"))
    log = ratings.sort_values("timestamp", kind="stable").merge(films, how="left")
    return log[["userId", "movieId", "genres"]].set_axis(["user", "item", "category"], axis=1)


def as_rows(read: Callable[[Path], pd.DataFrame], folder: Path, shuffled: tuple[str, ...] = ()) -> Job:
    """Each event after a user's first is a positive, with one fixed negative that the user never touched.

    The `shuffled` columns are dealt out to other rows, to show that nothing else gives the label away.
    """
    log, random = read(folder), np.random.default_rng(0)
    categories = log.groupby("item")["category"].first().to_dict()
    catalogue, rows = list(categories), []
    for user, events in log.groupby("user", sort=False)["item"]:
        items = events.tolist()
        for at, positive in enumerate(items[1:], 1):
            negative = positive
            while negative in items:
                negative = catalogue[random.integers(len(catalogue))]
            before = items[max(0, at - LONGEST) : at]
            history = before, [categories[item] for item in before]
            rows += [
                (user, i, categories[i], *history, int(i == positive), len(items) - at) for i in (positive, negative)
            ]
    table = pd.DataFrame(rows, columns=["user", "item", "category", "items", "categories", "label", "left"])
    for column, order in zip(shuffled, repeat(random.permutation(len(table)))):
        table[column] = table[column].to_numpy()[order]
    splits = {"train": table["left"] > 2, "valid": table["left"] == 2, "test": table["left"] == 1}
    return load_job(
        {
            "data": {"label": "label", "group": "user"} | {name: table[chosen] for name, chosen in splits.items()},
            "features": {"item": {"kind": "id"}, "category": {"kind": "id"}},
            "histories": {"clicks": {"columns": {"items": "item", "categories": "category"}}},
        }
    )


def as_log(read: Callable[[Path], pd.DataFrame], folder: Path) -> Job:
    log = read(folder).reset_index(drop=True)
    return load_job({"events": {"path": log, "user": "user", "item": "item", "item_features": ["category"]}})


def purchases(folder: Path) -> Job:
    """A seeded tenth of the households. November is valid, and December test."""
    log, products = (pd.read_parquet(_one(folder, f"{name}.parquet")) for name in ("transactions", "products"))
    households = np.unique(log["household_id"])
    log = log[log["household_id"].isin(np.random.default_rng(0).choice(households, len(households) // 10, False))]
    events = {
        "path": log.merge(products[["product_id", "product_category"]], how="left"),
        "user": "household_id",
        "item": "product_id",
        "time": "transaction_timestamp",
        "item_features": ["product_category"],
        "split": ["2017-11-01", "2017-12-01"],
    }
    return load_job({"events": events})


TASKS: dict[str, Callable[[Path], Job]] = {
    "Beauty rows": partial(as_rows, beauty),
    "Beauty rows, shuffled labels": partial(as_rows, beauty, shuffled=("label",)),
    "Beauty rows, shuffled histories": partial(as_rows, beauty, shuffled=("items", "categories")),
    "Beauty log": partial(as_log, beauty),
    "MovieLens rows": partial(as_rows, movielens),
    "purchases": purchases,
    "planted patterns": lambda folder: load_job(patterns.write_job(folder / "planted", 100_000)),
}
