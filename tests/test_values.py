"""A value has one meaning, whether it comes in a text file, Arrow, a frame or a request."""

import csv
import json
import unicodedata
from decimal import Decimal
from functools import partial
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from dinrec.inputs.config import Schema, SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.prepare import keep_table
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.files import files_of
from dinrec.inputs.reading.integer_lists import integer_lists
from dinrec.inputs.sources.choice import source_of
from dinrec.inputs.sources.rows.parsing import parse_files, parse_rows

SCHEMA = Schema.model_validate(
    {
        "data": {"train": "unused", "label": "label"},
        "features": {"item": {"kind": "id"}, "tags": {"kind": "bag"}, "price": {"kind": "number"}},
        "histories": {"clicks": {"columns": {"clicked": "item"}}},
    }
)


def key(value):
    """The stored key of an id, worked out in plain Python: SplitMix64 for integers and null, and XXH3 for text."""
    if isinstance(value, bool):
        value = str(value).lower()
    if isinstance(value, str):
        return xxhash.xxh3_64_intdigest(value.encode())
    x = ((-(2**63) if value is None else value) + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def meant(row):
    lists = ([key(value) for value in row[name] or []] for name in ("tags", "clicked"))
    return key(row["item"]), *lists, row["price"]


def understood(parsed):
    samples, keys = parsed.samples.unshared(), parsed.keys

    def lists(group, feature):
        return [ids.tolist() for ids in np.split(keys[feature][group.values[feature]], group.offsets[1:-1])]

    prices = [None if np.isnan(price) else price for price in samples.numbers[:, 0]]
    items = keys["item"][samples.ids["item"]].tolist()
    tags, clicked = lists(samples.bags["tags"], "tags"), lists(samples.histories["clicks"], "item")
    return list(zip(items, tags, clicked, prices, strict=True))


def read(data):
    return [row for parsed in parse_files(files_of(data), SCHEMA, labelled=False) for row in understood(parsed)]


class Recorder:
    """In place of an encoding, it keeps the keys that a request would look up."""

    def encode(self, parsed):
        self.rows = understood(parsed)
        return parsed.samples


def requested(history, candidates, context=None):
    source_of(SCHEMA).featurizer(recorder := Recorder()).request(history, candidates, context or {})
    return recorder.rows


WORDS = ["a", "007", "film noir", "O'Brien, Pat", 'the "x"', "é😀", "a\\b", "null", "None", "[x]", "1.10"]
IDS = {
    "integers": st.integers(-(2**53), 2**53) | st.integers(0, 9),
    "booleans": st.booleans(),
    "words": st.sampled_from(WORDS),
}
SPELLINGS = {
    "integers": [int, float, str, "{}.0".format, " {} ".format, lambda n: Decimal(f"{n}.0000000000"), np.int64],
    "booleans": [bool, str, json.dumps, lambda flag: str(flag).upper(), np.bool_],
    "words": [str, " {} ".format, partial(unicodedata.normalize, "NFD")],
}


@st.composite
def rows_and_spelling(draw):
    kind = draw(st.sampled_from(list(IDS)))
    value = st.none() | IDS[kind]
    listed = st.none() | st.lists(value, max_size=4)
    price = st.none() | st.floats(-1e6, 1e6)
    row = st.fixed_dictionaries({"item": value, "tags": listed, "clicked": listed, "price": price})
    return draw(st.lists(row, min_size=1, max_size=5)), draw(st.sampled_from(SPELLINGS[kind]))


def respelt(rows, spell):
    def each(value):
        return list(map(each, value)) if isinstance(value, list) else None if value is None else spell(value)

    return [{name: each(row[name]) for name in ("item", "tags", "clicked")} | {"price": row["price"]} for row in rows]


@given(rows_and_spelling(), st.sampled_from(["", "\\N", "NULL", "NaN"]))
def test_the_same_rows_mean_the_same_by_every_way(tmp_path_factory, drawn, null):
    folder, (rows, spell) = tmp_path_factory.mktemp("ways"), drawn
    expected, rows = list(map(meant, rows)), respelt(rows, spell)
    table, frame = pa.Table.from_pylist(rows), pd.DataFrame(rows)
    as_json = json.loads(json.dumps(rows, default=lambda value: value.item() if hasattr(value, "item") else str(value)))
    pq.write_table(table, folder / "rows.parquet")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in as_json))
    frame.assign(row=1).to_csv(folder / "pandas.csv", na_rep=null)
    with (folder / "json.csv").open("w") as file:
        cells = ([json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in as_json)
        csv.writer(file).writerows([["row", *rows[0]], *([1, *row] for row in cells)])
    for data in (*folder.iterdir(), table, frame, table.to_pandas(), table.to_pydict(), rows):
        assert read(data) == expected, data
    for row, meaning in zip([*rows, *as_json], expected * 2, strict=True):
        context = {"tags": row["tags"], "price": row["price"]}
        assert requested({"clicked": row["clicked"]}, [{"item": row["item"]}], context) == [meaning]


@given(rows_and_spelling(), st.sampled_from(["plain", "categorical"]))
def test_polars_frames_mean_the_same(tmp_path_factory, drawn, layout):
    polars = pytest.importorskip("polars")
    rows, spell = drawn
    frame = polars.from_arrow(pa.Table.from_pylist(respelt(rows, spell)))
    if layout == "categorical" and frame["item"].dtype == polars.String:
        frame = frame.cast({"item": polars.Enum(sorted(set(frame["item"]) - {None}))})
    if layout == "categorical" and frame["tags"].dtype == polars.List(polars.String):
        frame = frame.cast({"tags": polars.List(polars.Categorical)})
    folder = tmp_path_factory.mktemp("polars")
    frame.write_parquet(folder / "rows.parquet")
    for data in (frame, folder / "rows.parquet", keep_table(frame, str(folder))):
        assert read(data) == list(map(meant, rows))
    first = meant(rows[0] | {"clicked": None})
    assert requested({"clicked": []}, frame.drop("clicked"))[0] == first


def test_arrow_views_and_dictionaries_of_them():
    row = {"item": "a", "tags": ["b", None], "clicked": ["a", "c"], "price": 1.0}
    coded = pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), pa.array(["c", "a"], pa.string_view()))
    table = pa.table(
        {
            "item": coded[:1],
            "tags": pa.array([row["tags"]], pa.large_list(pa.string_view())),
            "clicked": pa.LargeListArray.from_arrays([0, 2], coded),
            "price": [1.0],
        }
    )
    assert read(table) == [meant(row)]


def test_a_frame_may_mix_types_in_used_and_unused_columns(tmp_path):
    rows = [
        {"item": 1, "tags": [1, "a"], "clicked": "", "price": 1, "notes": {"a": 1}},
        {"item": "a", "tags": np.nan, "clicked": [2.0, True], "price": "2.5", "notes": 3},
        {"item": 2.0, "tags": ("b",), "clicked": pd.NA, "price": None, "notes": object()},
    ]
    expected = [
        (key(1), [key(1), key("a")], [], 1),
        (key("a"), [], [key(2), key(True)], 2.5),
        (key(2), [key("b")], [], None),
    ]
    assert read(pd.DataFrame(rows)) == read(keep_table(pd.DataFrame(rows), str(tmp_path))) == expected


def test_requests_take_frames_and_arrays_and_refuse_text_for_a_list():
    rows = [{"item": item, "tags": [3], "price": 2.0} for item in (1, 2)]
    expected = [meant(row | {"clicked": [5, 6]}) for row in rows]
    for history in ({"clicked": np.array([5, 6])}, {"clicked": pd.Series([5.0, 6])}, pd.DataFrame({"clicked": [5, 6]})):
        assert requested(history, pd.DataFrame(rows)) == expected
    with pytest.raises(UserError, match=r"history.clicked: expected a list, found '123'"):
        requested({"clicked": "123"}, rows)
    with pytest.raises(UserError, match=r"candidates.0: expected a mapping"):
        requested({"clicked": []}, [1, 2])
    with pytest.raises(UserError, match="item: expected a list, found 1"):
        files_of(rows[0])


def chunk_of(values, written=False, **options):
    return Chunk(
        pa.record_batch({"c": values}),
        "file",
        SourceConfig(**options),
        lines=np.arange(len(values)) if written else None,
    )


def lists_in(cells, **options):
    ids, lengths = columns.id_lists(chunk_of(cells, **options), "c")
    return [part.tolist() for part in np.split(ids.each(), np.cumsum(lengths)[:-1])]


def test_typed_ids_are_their_text():
    uuid = UUID(int=2**100 + 5)
    for values, texts in (
        (pa.array([Decimal(0), Decimal(70), Decimal("7.5")], pa.decimal128(38, 10)), [0, 70, "7.5"]),
        (pa.array([uuid.bytes, None], pa.uuid()), [str(uuid), None]),
        (pa.array([0], pa.timestamp("ns")), ["1970-01-01 00:00:00"]),
    ):
        assert columns.ids(chunk_of(values), "c").each().tolist() == list(map(key, texts))


PRINTED = {
    "python": ["[3, 7, 12]", "[5]", "[]", "None"],
    "tuples": ["(3, 7, 12)", "(5,)", "()", "nan"],
    "sets": ["{3, 7, 12}", "{5}", "set()", "<NA>"],
    "numpy": ["[ 3  7\n 12]", "[5]", "[]", "nan"],
    "numpy floats": ["[ 3.  7. 12.]", "[5.]", "[]", ""],
    "numpy scalars": ["[np.int64(3), np.float32(7.0), np.str_('12')]", "[np.int64(5)]", "[]", ""],
    "numpy repr": ["array([ 3,  7,\n       12], dtype=int32)", "array([5])", "array([], dtype=int64)", ""],
    "numpy text": ["['3' '7' '12']", "['5']", "[]", ""],
    "torch": ["tensor([3, 7, 12])", "tensor([5])", "tensor([])", ""],
    "postgres": ['{3,"7",12}', "{5}", "{}", "\\N"],
    "sql": ["ARRAY[3,7,12]", "ARRAY[5]", "ARRAY[]", "NULL"],
    "spark": ["WrappedArray(3, 7, 12)", "WrappedArray(5)", "WrappedArray()", "null"],
    "hive": ["3\x027\x0212", "5", "", "\\N"],
    "r": ["c(3, 7, 12)", "5", "integer(0)", "NA"],
    "bare": ["3 7 12", "5", "", "NA"],
}


@pytest.mark.parametrize("tool", PRINTED)
def test_lists_as_tools_print_them(tool):
    expected = [[key(3), key(7), key(12)], [key(5)], [], []]
    assert lists_in(PRINTED[tool]) == expected
    if tool not in ("hive", "bare"):
        for separator in " ,^":
            assert lists_in(PRINTED[tool], list_separator=separator) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['{a,"b, c",NULL}'], [["a", "b, c", None]]),
        (["[film noir, it's on, null]"], [["film noir", "it's on", None]]),
        (["['a b' None\n 'c']"], [["a b", None, "c"]]),
        (["(no genres listed)", "a|b"], [["(no genres listed)"], ["a", "b"]]),
        (["{a}|{b}", "c"], [["{a}", "{b}"], ["c"]]),
        (["US|CA", "NA"], [["US", "CA"], ["NA"]]),
    ],
)
def test_words_in_lists_stay_whole(cells, expected):
    assert lists_in(cells) == [list(map(key, ids)) for ids in expected]


def test_na_is_an_event_only_where_it_is_a_candidate():
    for item, events in (("NA", [key("NA")]), ("US", [])):
        rows = pa.record_batch({"item": [item, "CA"], "tags": ["", ""], "clicked": ["NA", "US|CA"], "price": [1, 1]})
        assert (
            understood(parse_rows(Chunk(rows, "file", SourceConfig()), SCHEMA, labelled=False).gather(SCHEMA))[0][2]
            == events
        )


def test_genres_that_are_one_id_in_the_candidate_are_one_in_its_history():
    rows = pa.record_batch({"item": ["a|b"], "tags": [""], "clicked": ["a|b^c|d"], "price": [1]})
    parsed = parse_rows(Chunk(rows, "file", SourceConfig(list_separator="^")), SCHEMA, labelled=False).gather(SCHEMA)
    assert understood(parsed)[0][2] == [key("a|b"), key("c|d")]


SLATES = [f"N{i}-1 N{i + 1}-0 N{i + 2}-0" for i in range(12)]
VECTORS = [str([i + 0.25, -i - 0.5, i + 0.75]) for i in range(30)]
PACKED = ["item:3#cate:1;item:4#cate:2", "item:5#cate:1"]
WEIGHTED = ["t1:0.9|t2:0.25", "t3:0.5|t1:0.1"]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["[1]", str(np.arange(2000))], {}, "row 2: the list was shortened"),
        (["[1]", str(np.arange(2000))], {"list_separator": " "}, "row 2: the list was shortened"),
        (["[1, 2, ... 5 more fields]"], {}, "shortened"),
        (["[1, 2, 3, 4..."], {}, "shortened"),
        (["[]", "[[1, 2], [3]]"], {}, "row 2: a list holds lists"),
        (["[('a', 1), ('b', 2)]"], {}, "a list holds lists"),
        ([[[1, 2], [3]]], {}, "each item of a list must be one id"),
        (["a,b;c,d", "a,c"], {"list_separator": ";"}, "holds several values"),
        (SLATES, {}, "slate"),
        ([cell.split() for cell in SLATES], {}, "slate"),
        (VECTORS, {}, "vector"),
        (list(map(json.loads, VECTORS)), {}, "vector"),
        (PACKED, {}, "packs several fields"),
        (WEIGHTED, {}, "weights"),
        (["{'a': 0.5, 'b': 0.25}"], {}, "weights"),
    ],
)
def test_lists_of_more_than_ids_are_refused(cells, options, message):
    with pytest.raises(UserError, match=f"file: column 'c'.*{message}"):
        lists_in(cells, **options)


@pytest.mark.parametrize(
    "cells", [SLATES, VECTORS, PACKED, WEIGHTED, ["a,b;c,d", "a;b,c"], ["1,000", "1,001", "12,345"]]
)
def test_compound_cells_are_ids_only_if_the_job_says_so(cells):
    with pytest.raises(UserError, match="plain_ids"):
        columns.ids(chunk_of(cells), "c")
    assert columns.ids(chunk_of(cells, plain_ids="c"), "c").each().tolist() == list(map(key, cells))


def test_real_ids_with_marks_pass():
    for ids in ([f"sku-{i}" for i in range(40)], ["urn:li:item:3", "item:4"], ["3.5", "4.5"], ["Heat, The", "a"]):
        assert lists_in(["|".join(ids)], list_separator="|") == lists_in([ids]) == [list(map(key, ids))]


def test_reading_format_1_gives_the_keys_that_its_vocabularies_hold():
    cells = ["True", " 19", "19.0", "19.00", "", "\\N"]
    in_file = ["True", 19, 19, "19.00", None, "\\N"]
    for written, ids in ((False, cells), (True, in_file)):
        assert columns.ids(chunk_of(cells, written, reading_format=1), "c").each().tolist() == list(map(key, ids))
    decimals = pa.array([Decimal(7)], pa.decimal128(38, 2))
    assert columns.ids(chunk_of(decimals, reading_format=1), "c").each().tolist() == [key("7.00")]
    assert lists_in(["{3,7}", "None"], reading_format=1) == [[key("{3"), key("7}")], [key("None")]]
    assert lists_in(WEIGHTED[:1], reading_format=1) == [[key("t1:0.9"), key("t2:0.25")]]


NEARLY_INTEGERS = st.lists(st.sampled_from([*"0127 ,,^^|;[]-.", "", "12", ", ", "9" * 18]), max_size=7).map("".join)
INTEGER_LISTS = st.lists(st.lists(st.integers(0, 10**18 - 1).map(str), max_size=4), min_size=1, max_size=4)


@settings(max_examples=300)
@given(
    INTEGER_LISTS,
    st.sampled_from(["^", "|", ";", ",", ", ", " ", "\x02"]),
    st.sampled_from(["{}", "[{}]"]),
    st.lists(st.none() | NEARLY_INTEGERS, max_size=1),
    st.sampled_from([None, None, ",", "^", " "]),
)
def test_the_quick_way_to_integer_lists_gives_up_or_agrees(lists, mark, form, odd_cells, separator):
    cells = pa.array(["cut off", *(form.format(mark.join(ids)) for ids in lists), *odd_cells])[1:]
    quick = integer_lists(cells, separator)
    assert quick is not None or odd_cells or separator or not any(lists)
    if quick is not None:
        expected = lists_in(cells, list_separator=separator)
        assert [[key(value) for value in ids] for ids in quick.to_pylist()] == expected
