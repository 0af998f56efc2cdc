"""Turn a paper's public data set, once you have downloaded it, into the files that its job here reads.

python convert.py amazon|movielens|taobao|tmall|alipay DOWNLOADS OUT
dinrec train OUT/job.toml --out RUN
"""

import ast
import gzip
import shutil
import sys
from pathlib import Path

import duckdb
import pyarrow as pa


def amazon(db: duckdb.DuckDBPyConnection, downloads: Path, out: Path) -> None:
    """An item's category is the last of its last path. The metadata is Python literals, not JSON."""
    with gzip.open(downloads / "meta_Electronics.json.gz", "rt") as lines:
        products = map(ast.literal_eval, lines)
        items = [{"item": product["asin"], "category": product["categories"][-1][-1]} for product in products]
    db.register("items", pa.Table.from_pylist(items))
    columns = {"reviewerID": "VARCHAR", "asin": "VARCHAR", "unixReviewTime": "BIGINT"}
    db.read_json(str(downloads / "reviews_Electronics_5.json.gz"), columns=columns).create_view("reviews")
    # The authors order reviews of one day arbitrarily, and let each see those before it.
    db.sql("""
        SELECT reviewerID AS "user", item, category, row_number() OVER (ORDER BY unixReviewTime, item) AS time
        FROM reviews JOIN items ON asin = item
    """).write_parquet(str(out / "log.parquet"))


def movielens(db: duckdb.DuckDBPyConnection, downloads: Path, out: Path) -> None:
    """Ratings of 4 and 5 are positive. 100,000 of the 138,493 users train, and the others test."""
    for name in ("ratings", "movies"):
        db.read_csv(str(downloads / f"{name}.csv")).create_view(name)
    db.execute("""
        CREATE TABLE events AS
        SELECT userId AS "user", movieId AS item, split_part(genres, '|', 1) AS category, rating >= 4 AS label,
               timestamp, hash(userId) % 138493 < 100000 AS trains
        FROM ratings JOIN movies USING (movieId)
    """)
    for split, trains in (("train", "trains"), ("test", "NOT trains")):
        db.sql(f"""
            SELECT "user", item, category, label,
                   list(item) OVER earlier AS items, list(category) OVER earlier AS categories
            FROM events WHERE {trains}
            WINDOW earlier AS (PARTITION BY "user" ORDER BY timestamp, item ROWS BETWEEN 50 PRECEDING AND 1 PRECEDING)
        """).write_parquet(str(out / f"{split}.parquet"))


def _alibaba(file: str, user: str, item: str, category: str, time: str, names: list[str] | None = None):
    def convert(db: duckdb.DuckDBPyConnection, downloads: Path, out: Path) -> None:
        options = {"header": False, "names": names} if names else {"header": True}
        db.read_csv(str(downloads / file), all_varchar=True, **options).create_view("log")
        query = f'SELECT {user} AS "user", {item} AS item, {category} AS category, {time}::BIGINT AS time FROM log'
        db.sql(query).write_parquet(str(out / "log.parquet"))

    return convert


RECIPES = {
    "amazon": (amazon, "amazon.toml"),
    "movielens": (movielens, "movielens.toml"),
    "taobao": (_alibaba("UserBehavior.csv", "u", "i", "c", "t", ["u", "i", "c", "behaviour", "t"]), "alibaba.toml"),
    "tmall": (_alibaba("user_log_format1.csv", "user_id", "item_id", "cat_id", "time_stamp"), "alibaba.toml"),
    "alipay": (_alibaba("ijcai2016_taobao.csv", "use_ID", "ite_ID", "cat_ID", "time"), "alibaba.toml"),
}

if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[1] not in RECIPES:
        sys.exit(__doc__)
    convert, job = RECIPES[sys.argv[1]]
    (folder := Path(sys.argv[3])).mkdir(parents=True, exist_ok=True)
    convert(duckdb.connect(config={"autoinstall_known_extensions": False}), Path(sys.argv[2]), folder)
    shutil.copy(Path(__file__).with_name(job), folder / "job.toml")
