"""Every row of every file is read once and in order, or the file is refused."""

import csv
import gzip
import io
import os
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dinrec.inputs.config import DataConfig, SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading import columns, delimited, separators
from dinrec.inputs.reading.files import find
from dinrec.inputs.reading.loans import copying, loans
from dinrec.inputs.reading.stream import read

NAMES = ["user", "query", "item"]
ROWS = [[str(i), f"word{i % 7}", str(100 + i)] for i in range(30)]


def text_of(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in [NAMES, *rows])


def rows_in(path, **options):
    chunks = read(find([str(path)]), NAMES, SourceConfig(**options))
    return [list(row.values()) for chunk in chunks for row in chunk.rows.to_pylist()]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), NAMES), path)


def test_a_zip_is_read_like_a_folder(tmp_path):
    write_parquet(tmp_path / "last.parquet", ROWS[20:])
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("rows")
        archive.writestr("README.txt", "Some rows")
        archive.writestr("__MACOSX/rows/._part-1.csv", b"\0")
        archive.write(tmp_path / "last.parquet", "rows/part-10.parquet")
        archive.writestr("rows/part-1.csv", text_of(ROWS[:10]))
        archive.writestr("rows/part-2.csv.gz", gzip.compress(text_of(ROWS[10:20]).encode()))
    assert rows_in(tmp_path / "a.zip") == ROWS
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("users.csv", "user,age\n1,2\n")
    with pytest.raises(UserError, match=r"a.zip \(users.csv\): column 'query' is missing"):
        rows_in(tmp_path / "a.zip")


@pytest.mark.parametrize(("codec", "ending"), [("zstd", "zst"), ("gzip", "gz")])
def test_a_compressed_file_is_whole_or_refused(tmp_path, codec, ending):
    rows = [[str(i), "word", str(i * i)] for i in range(20_000)]
    content, path = pa.compress(text_of(rows).encode(), codec, asbytes=True), tmp_path / f"a.csv.{ending}"
    for cut in (*range(0, len(content), len(content) // 9), len(content) - 1):
        path.write_bytes(content[:cut])
        with pytest.raises(UserError, match="truncated"):
            rows_in(path)
    path.write_bytes(content + pa.compress(b"1,2,3\n", codec, asbytes=True))
    assert rows_in(path) == [*rows, ["1", "2", "3"]]


@pytest.mark.parametrize(("codec", "ending"), [("zstd", "zst"), ("gzip", "gz")])
def test_parquet_with_a_codec_in_its_name(tmp_path, codec, ending):
    write_parquet(path := tmp_path / f"a.parquet.{ending}", ROWS)
    assert rows_in(path) == ROWS
    path.write_bytes(pa.compress(path.read_bytes(), codec, asbytes=True))
    assert rows_in(path) == ROWS


def test_parts_go_by_their_numbers(tmp_path):
    for i, row in enumerate(ROWS[:12]):
        (tmp_path / f"part-{i}.csv").write_text(text_of([row]))
    assert rows_in(tmp_path) == rows_in(tmp_path / "*.csv") == ROWS[:12]
    assert rows_in(tmp_path, reading_format=1) == sorted(ROWS[:12])


@pytest.mark.parametrize(
    ("kind", "marker", "folder"),
    [
        ("Delta Lake", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "."),
        ("Hudi", "2024/01/.hoodie_partition_metadata", "2024/01"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=1"),
    ],
)
def test_a_lake_table_is_refused_unless_its_files_are_named(tmp_path, kind, marker, folder):
    write_parquet(path := tmp_path / "table" / folder / "a.parquet", ROWS)
    (tmp_path / "table" / marker).parent.mkdir(exist_ok=True)
    (tmp_path / "table" / marker).write_text("{}")
    for pattern in (tmp_path, tmp_path / "table", path.parent, path.parent / "*.parquet"):
        with pytest.raises(UserError, match=f"{kind}, whose files also hold deleted"):
            rows_in(pattern)
    assert rows_in(path) == ROWS


@pytest.mark.parametrize("separator", [",", "\t", "::"])
@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("distance", [1, 2])
def test_stray_quotes_lose_no_row(tmp_path, separator, column, distance):
    rows = [list(row) for row in ROWS]
    rows[8][column], rows[8 + distance][column] = '"big', 'ruler 12"'
    (path := tmp_path / "a.txt").write_text(text_of(rows, separator))
    with pytest.raises(UserError, match=r"line 10: a quote is not closed.*quoting = false"):
        rows_in(path)
    assert rows_in(path, quoting=False) == rows


def test_cells_of_several_lines_stay_cells(tmp_path):
    rows = [["1", "Good, cheap\nWell, mostly", "5"], ["2", "one\ntwo", "6"], ["3", "a,1\n2,b", "7"]]
    for count, options in ((2, {}), (3, {"quoting": True})):
        with (path := tmp_path / "a.csv").open("w") as file:
            csv.writer(file).writerows([NAMES, *rows[:count]])
        assert rows_in(path, **options) == rows[:count]


@pytest.mark.parametrize("separator", ["::", "\x01", " ", "|~|", "§", "\0", "\x1f"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_any_separator(tmp_path, monkeypatch, separator, encoding):
    monkeypatch.setattr(separators, "MAX_ROW_BYTES", 50)
    rows = [*ROWS, ["1", "Léon:it's", "2"], ["3", f"a{separator}b", "4"]]
    text = text_of([*rows[:-1], ["3", f'"a{separator}b"', "4"]], separator)
    (path := tmp_path / "a.dat").write_text(text, encoding)
    assert rows_in(path, separator=separator, encoding=encoding) == rows
    path.write_text(text.split("\n", 1)[1], encoding)
    assert rows_in(path, separator=separator, encoding=encoding, columns=NAMES) == rows


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text_of(ROWS), {"separator": "::"}, "only one column"),
        (text_of([["1", "[2,3]", "4"]]), {}, "line 2 has 4 columns.*must be in quotes"),
        ('[\n  {\n    "user": 1\n  }\n]', {}, "is one JSON array; write JSON Lines"),
        ('[ {"user": 1}]', {}, "is one JSON array; write JSON Lines"),
    ],
)
def test_unreadable_text_names_the_cause(tmp_path, content, options, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        rows_in(tmp_path / "a.txt", **options)


def prices(folder, *files, separator="\t"):
    """The last file is the job's valid file, and only it is read."""
    paths = [str(folder / f"{i}.csv") for i in range(len(files))]
    for i, values in enumerate(files):
        (folder / f"{i}.csv").write_text(text_of([["1", "a", value] for value in values], separator))
    options = DataConfig(train=paths, valid=paths[-1], label="user")
    return [price for chunk in read(find(paths[-1:]), NAMES, options) for price in columns.numbers(chunk, "item")]


def test_a_job_has_one_decimal_mark(tmp_path, monkeypatch):
    assert prices(tmp_path, ["2,5"], ["1.250", "3"]) == [1250, 3]
    assert prices(tmp_path, ["1.250.000"], ["1,250"]) == [1.25]
    assert prices(tmp_path, ["2.5"], ["1,250"]) == [1250]
    assert prices(tmp_path, ["2.5"], ["1.250"]) == prices(tmp_path, ["1.250"]) == [1.25]
    with pytest.raises(UserError, match=r"row 1 \(line 2\): '1.250' could be thousands or a fraction"):
        prices(tmp_path, ["2.5"], ["2,5"], ["1.250"])
    with pytest.raises(UserError, match="could be thousands or a fraction"):
        prices(tmp_path, ["1.250"], separator=";")
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 200)
    assert prices(tmp_path, ["1.250"] * 100 + ["2,5"]) == [1250] * 100 + [2.5]


@pytest.mark.parametrize("dated", [True, False])
def test_a_change_at_a_web_address_is_noticed(tmp_path, dated):
    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if dated or name != "Last-Modified":
                super().send_header(name, value)

    rows, path = ROWS * 500, tmp_path / "a.csv"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url, stamps = f"http://127.0.0.1:{server.server_port}/a.csv", []
        try:
            for content, date in ((rows, 1000), (rows, 1000), (rows[::-1], 1000), (rows[:1:-1] + rows[:2], 2000)):
                path.write_text(text_of(content))
                os.utime(path, (date, date))
                stamps.append(find([url])[0].stamp())
                assert rows_in(url) == content
            (tmp_path / "a.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
            assert rows_in(f"{url}.gz") == content
        finally:
            server.shutdown()
    assert stamps[0] == stamps[1]
    assert len(set(stamps)) == 3


def test_reading_waits_for_a_thread_that_still_holds_the_file():
    held = []
    with loans() as lend:
        held.append(lend(io.BytesIO()))
        threading.Timer(0.05, held.clear).start()
    assert not held


def test_a_block_that_arrow_has_read_holds_none_of_pythons_bytes():
    text = bytes(range(256)) * 1024
    references = sys.getrefcount(text)

    class Stream(io.BytesIO):
        def read(self, _):
            return text

    block = copying(Stream()).read_buffer(len(text))
    assert block.to_pybytes() == text
    assert sys.getrefcount(text) == references
