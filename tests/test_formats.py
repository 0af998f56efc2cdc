"""The same data in every format and spelling gives the same samples."""

import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import UTC, datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job
from jobs import changed, rows

TABLE = changed(rows(60), price=[None, 1234.5, *[0.25 * i for i in range(58)]], city=[None, 2**53, *range(58)])
TIMES = [datetime(2024, 1, 2, 0, 30, tzinfo=UTC) + timedelta(hours=13 * i, seconds=i) for i in range(40)]


def digests(job_file, train, **options):
    settings = {f"data.{key}": value for key, value in {"train": train, "valid": None, "test": None, **options}.items()}
    return prepare(load_job(job_file, settings)).digests()


def as_csv(separator=",", lists="^", cell=str, header=str, table=TABLE, **dialect):
    def spelt(value):
        if isinstance(value, list):
            return lists(value) if callable(lists) else lists.join(map(str, value))
        return "" if value is None else cell(value)

    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, **{"lineterminator": "\n"} | dialect)
    writer.writerows([map(header, table.column_names), *(map(spelt, row.values()) for row in table.to_pylist())])
    return text.getvalue()


def as_jsonl(change=lambda i, row: row):
    return "".join(json.dumps(change(i, row)) + "\n" for i, row in enumerate(TABLE.to_pylist()))


def european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,")) if isinstance(value, float) else str(value)


SAVED = {
    "plain.csv": as_csv(),
    "tabs.tsv": as_csv("\t", ","),
    "bars.txt": as_csv("|", " "),
    "windows.csv": "\ufeff" + as_csv(lineterminator="\r\n", quoting=csv.QUOTE_ALL),
    "european.csv": "sep=;\n" + as_csv(";", "|", european),
    "thousands.csv": as_csv(cell=lambda value: f"{value:,}" if isinstance(value, float) else str(value)),
    "headers.csv": as_csv(header=lambda name: f" {name.replace('_', ' ').title()} "),
    "padded.csv": as_csv(lists=", ", cell=lambda value: f" {value} "),
    "titled.csv": "ClickStage, by user" + "," * 10 + "\n\nExported today\n" + as_csv(),
    "gaps.csv": as_csv().replace("\n", "\n\n" + "," * 11 + "\n  \n", 30),
    "python-lists.csv": as_csv(lists=repr),
    "pandas.csv": TABLE.to_pandas().to_csv(),
    "rows.jsonl": as_jsonl(),
    "titled.jsonl": "# ClickStage, by user\n\n// Exported today\n" + as_jsonl(),
    "sparse.jsonl": "\ufeff"
    + as_jsonl(lambda i, row: {k: v for k, v in row.items() if v not in (None, [])})
    + "\r\n\n",
    "mixed.jsonl": as_jsonl(
        lambda i, row: row | {"item": str(row["item"]), "label": bool(row["label"])} if i % 2 else row
    ),
    "rows.csv.gz": gzip.compress(as_csv().encode()),
    "rows.jsonl.bz2": bz2.compress(as_jsonl().encode()),
    "rows.csv.xz": lzma.compress(as_csv().encode()),
    "rows.csv.zst": pa.compress(as_csv().encode(), "zstd", asbytes=True),
}


def save(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture(scope="module")
def expected(job_file):
    return digests(job_file, TABLE)


@pytest.mark.parametrize("name", SAVED)
def test_saved_any_way(job_file, tmp_path, expected, name):
    assert digests(job_file, save(tmp_path / name, SAVED[name])) == expected


def test_without_a_header_and_in_another_encoding(job_file, tmp_path, expected):
    path = save(tmp_path / "rows.csv", as_csv(";").split("\n", 1)[1].encode("utf-16"))
    assert digests(job_file, path, columns=TABLE.column_names, encoding="utf-16") == expected
    with pytest.raises(UserError, match="set `encoding`"):
        digests(job_file, path)
    with pytest.raises(UserError, match="seems to have no header"):
        digests(job_file, path, encoding="utf-16")


def test_a_dataframe(job_file, expected):
    assert digests(job_file, TABLE.to_pandas().astype({"category": "category"})) == expected


def test_hive_partitions(job_file, tmp_path):
    table = TABLE.sort_by("category")
    pq.write_to_dataset(table, tmp_path / "rows", partition_cols=["category"], preserve_order=True)
    assert digests(job_file, tmp_path / "rows") == digests(job_file, table)


def test_ids_in_text_keep_their_spelling(job_file, tmp_path):
    ids = ["001", "1", "-1", str(2**53), str(2**53 + 1), str(2**63 + 1), None, "NA", "2024-01-01", "true"] * 6
    table = changed(TABLE, item=ids, bought=[[i] if i else [] for i in ids])
    assert digests(job_file, save(tmp_path / "a.csv", as_csv(table=table))) == digests(job_file, table)
    big = changed(TABLE, item=pa.array([1, 2**53 + 1, 2**63 + 1] * 20, pa.uint64()))
    path = save(tmp_path / "a.jsonl", "\n".join(map(json.dumps, big.to_pylist())))
    assert digests(job_file, path) == digests(job_file, big)


def with_line(number, edit):
    lines = as_csv().split("\n")
    lines[number - 1] = edit(lines[number - 1])
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", lambda: with_line(9, lambda line: line + ",1"), "line 9 has 13 columns instead of 12"),
        ("a.csv", lambda: with_line(9, lambda line: line[:-1] + "2"), r"'label', row 8 \(line 9\): a label must be"),
        ("a.csv", lambda: with_line(9, lambda line: line[:-1] + '"1'), "a quote is not closed"),
        ("a.csv", lambda: as_csv(table=changed(TABLE, price=["1,234"] * 60)), "could be thousands or a fraction"),
        ("a.csv", lambda: as_csv(table=changed(TABLE, price=["12 34"] * 60)), "expected a number, found '12 34'"),
        ("a.csv", lambda: as_csv(table=changed(TABLE, item=["1.23457E+11"] * 60)), "has lost digits"),
        ("a.csv", lambda: as_csv(table=changed(TABLE, tags=["a|b,c"] * 60)), "set list_separator"),
        ("a.csv", lambda: as_csv(table=changed(TABLE, tags=["film noir"] * 60)), "one id or several"),
        ("a.csv", lambda: as_csv(table=changed(TABLE[:1], tags=[[1] * 70_000])), "at most 65,536 ids"),
        ("a.csv", lambda: with_line(9, lambda line: "1" * 10_000_000 + line), "over the limit of 4 MiB"),
        ("a.csv", lambda: with_line(1, lambda line: line + ",x" * 10_000), "the limit is 10,000"),
        ("a.csv", lambda: with_line(1, lambda line: line.replace("city", "ITEM").replace("item,", "Item,")), "any of"),
        ("a.csv", lambda: as_csv().split("\n")[0], "has no rows"),
        ("a.csv", lambda: "", "has no rows"),
        ("a.csv.gz", lambda: gzip.compress(as_csv().encode())[:-200], "truncated"),
        ("a.jsonl", lambda: as_jsonl()[:-20], "line 60 is not valid JSON"),
        ("a.jsonl", lambda: as_jsonl() + "[" * 100_000, "line 61 is not valid JSON"),
        ("a.jsonl", lambda: as_jsonl() + " " * 10_000_000 + "{}", "line 61 is over the limit"),
    ],
)
def test_ambiguous_or_bad_files_name_the_cause(job_file, tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        digests(job_file, save(tmp_path / name, content()))


def log_digests(folder, times, **keys):
    table = pd.DataFrame({"user": [i % 3 for i in range(len(times))], "item": range(len(times)), "time": times})
    table[::-1].to_csv(folder / "log.csv", index=False)
    events = {"path": folder / "log.csv", "user": "user", "item": "item", "time": "time", "split": "2024-01-07T12:00"}
    return prepare(load_job({"events": events | keys})).digests()


@pytest.mark.parametrize(
    "spell",
    [
        datetime.isoformat,
        lambda time: f"{time + timedelta(hours=2):%Y-%m-%d %H:%M:%S} +02:00",
        *(
            lambda time, form=form: time.strftime(form)
            for form in (
                "%F %T",
                "%Y/%m/%d %T UTC",
                "%d.%m.%Y %T",
                "%d/%m/%Y %T",
                "%-m/%-d/%y %-I:%M:%S %p",
                "%a, %d %b %Y %T GMT",
                "%B %-d, %Y %T",
            )
        ),
    ],
)
def test_dates_in_any_spelling(tmp_path, spell):
    assert log_digests(tmp_path, list(map(spell, TIMES))) == log_digests(tmp_path, [time.timestamp() for time in TIMES])


def test_dates_that_could_be_read_two_ways(tmp_path):
    times = [f"{time:%d/%m/%Y %T}" for time in TIMES[:15]]
    with pytest.raises(UserError, match=r"row 1 \(line 2\): '09/01/2024' could be day first or month first"):
        log_digests(tmp_path, times)
    assert log_digests(tmp_path, times, day_first=True) == log_digests(tmp_path, TIMES[:15])
    with pytest.raises(UserError, match="in the order of day and month that the others have"):
        log_digests(tmp_path, [*times, "13/01/2024", "01/13/2024"])
