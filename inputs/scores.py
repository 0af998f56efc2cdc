"""Predictions, and the file that they go to."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array
from dinrec.inputs.storage.cache import is_remembered, remember
from dinrec.inputs.storage.checksums import digest_of
from dinrec.inputs.storage.drafts import scratch_in

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".csv.gz": ",", ".tsv.gz": "\t"}
_OTHER_FORMATS = {".txt", ".json", ".jsonl", ".ndjson", ".xls", ".xlsx", ".arrow", ".feather", ".orc", ".avro", ".npy"}
_OTHER_FORMATS |= {".pkl", ".gz", ".bz2", ".xz", ".zst", ".zip"}
_MARK = b"dinrec.scores"


def probability(logit: Array) -> Array:
    """In float64, where distinct logits stay distinct."""
    return np.exp(-np.logaddexp(0, -logit.astype(np.float64)))


def write_scores(
    scores: Iterable[Array], out: Path, files: Sequence[File | InMemory], keep: Sequence[str], options: SourceConfig
) -> None:
    """The files' columns to `keep`, and `score`. The result takes the place of `out` only once it is whole."""
    if out.exists() and any(Path(file.path).exists() and out.samefile(file.path) for file in files):
        raise UserError(f"{out}: the scores would overwrite the rows that they are for; choose another --out")
    if "score" in keep:
        raise UserError("--keep: the column 'score' would be there twice")
    separator = _separator(out)
    tables = _beside(iter(scores), files, keep, options) if keep else (pa.table({"score": score}) for score in scores)
    try:
        first = next(tables, None) or pa.table({name: pa.array([], "str") for name in keep} | {"score": np.empty(0)})
        if out.exists() and not _may_replace(out):
            raise UserError(f"{out} exists, and isn't known to hold dinrec's scores; remove it or choose another --out")
        with scratch_in(out.parent) as scratch:
            draft = scratch / f"scores{out.suffix.lower()}"
            rest = (table.cast(first.schema) for table in tables)
            if separator:
                _write_text(chain([first], rest), first.schema, draft, separator)
            else:
                _write_parquet(chain([first], rest), first.schema, draft)
            draft.replace(out)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"--keep: a column's type differs between the files: {error}") from error
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror or error}") from error


def _separator(out: Path) -> str | None:
    """That of the text format which the name asks for, or None for Parquet."""
    for ending, separator in _SEPARATORS.items():
        if out.name.lower().endswith(ending):
            return separator
    if out.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{out}: scores can't be written as {out.suffix}; end the name in .parquet, .csv or .tsv")
    return None


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> None:
    # The mark names the columns, since Arrow keeps it in a file to which somebody has added more.
    with pq.ParquetWriter(path, schema.with_metadata({_MARK: json.dumps(schema.names)})) as writer:
        for table in tables:
            writer.write_table(table)


def _write_text(tables: Iterable[pa.Table], schema: pa.Schema, path: Path, separator: str) -> None:
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        raise UserError(f"--keep: the column {nested[0]!r} holds lists, which need an --out that ends in .parquet")
    options = csv.WriteOptions(delimiter=separator)
    with pa.output_stream(str(path)) as stream, csv.CSVWriter(stream, schema, write_options=options) as writer:
        for table in tables:
            writer.write_table(table)
    remember("scores", digest_of([path]))  # text has no room for a mark


def _may_replace(out: Path) -> bool:
    """Only an empty file, or scores as they were written here."""
    if not out.is_file():
        return False
    with suppress(pa.ArrowException, OSError):
        schema = pq.read_schema(out)
        return bool((schema.metadata or {}).get(_MARK) == json.dumps(schema.names).encode())
    return not out.stat().st_size or is_remembered("scores", digest_of([out]))


def _beside(
    scores: Iterator[Array], files: Sequence[File | InMemory], keep: Sequence[str], options: SourceConfig
) -> Iterator[pa.Table]:
    """The kept columns are read on their own, untouched, and in chunks that needn't match the scores'."""
    ready = np.empty(0)
    for chunk in read(files, keep, options):
        while len(ready) < len(chunk.rows):
            ready = np.append(ready, next(scores))
        yield pa.table(chunk.rows).append_column("score", pa.array(ready[: len(chunk.rows)]))
        ready = ready[len(chunk.rows) :]
