"""A generated click log, in which a click depends on what the user did before."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.samples import offsets_of

_ITEMS, _CATEGORIES, _INTERESTS, _LONGEST = 2_000, 40, 3, 40

_JOB = """\
[data]
train = "train.parquet"
valid = "valid.parquet"
test = "test.parquet"
label = "clicked"
group = "user"
cache = "cache"

[features]
item = { kind = "id" }
category = { kind = "id" }
price = { kind = "number" }

[histories.clicks]
columns = { clicked_items = "item", clicked_categories = "category" }

[train]
epochs = 3
batch_size = 512
"""


def write_click_job(folder: Path, users: int) -> Path:
    """Write the three splits, with ten impressions per user, and return their job file."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate({"train": users, "valid": users // 8, "test": users // 8}.items()):
        pq.write_table(click_log(count, seed), folder / f"{split}.parquet")
    (folder / "job.toml").write_text(_JOB)
    return folder / "job.toml"


def click_log(users: int, seed: int, impressions: int = 10) -> pa.Table:
    """Users click on cheap items of the categories that they clicked on before, above all of the last one."""
    random = np.random.default_rng(seed)
    interests = random.integers(_CATEGORIES, size=(users, _INTERESTS))

    def items_for(user: np.ndarray, on_topic: float) -> np.ndarray:
        liked = interests[user, random.integers(_INTERESTS, size=len(user))]
        category = np.where(random.random(len(user)) < on_topic, liked, random.integers(_CATEGORIES, size=len(user)))
        popularity = ((_ITEMS // _CATEGORIES) ** random.random(len(user))).astype(int)
        return np.asarray(category + _CATEGORIES * popularity)

    lengths = random.integers(1, _LONGEST + 1, users)
    offsets, actor = offsets_of(lengths), np.repeat(np.arange(users), lengths)
    events = items_for(actor, 0.8)
    user = np.repeat(np.arange(users), impressions)
    item, price = items_for(user, 0.4), random.lognormal(3, 0.5, len(user)).round(2)
    category = item % _CATEGORIES
    seen = np.bincount(actor * _CATEGORIES + events % _CATEGORIES, minlength=users * _CATEGORIES)
    last = events[offsets[1:] - 1] % _CATEGORIES
    logit = 2 * np.log1p(seen[user * _CATEGORIES + category]) + 2 * (category == last[user]) - np.log(price)
    return pa.table(
        {
            "user": user + seed * 10**9,
            "item": item,
            "category": category,
            "price": price,
            "clicked_items": pa.LargeListArray.from_arrays(offsets, events).take(user),
            "clicked_categories": pa.LargeListArray.from_arrays(offsets, events % _CATEGORIES).take(user),
            "clicked": (random.logistic(size=len(user)) < logit).astype(np.int8),
        }
    )
