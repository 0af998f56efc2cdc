"""Predictions, and the file that they go to."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.config import Source
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array


def probability(logit: Array) -> Array:
    """In float64, where distinct logits stay distinct."""
    return np.exp(-np.logaddexp(0, -logit.astype(np.float64)))


def write_scores(
    scores: Iterable[Array], out: Path, files: Sequence[File | InMemory], keep: Sequence[str], options: Source
) -> None:
    """The files' columns to `keep`, and `score`. The result takes the place of `out` only once it is whole."""
    if out.exists() and any(Path(file.path).exists() and out.samefile(file.path) for file in files):
        raise UserError(f"{out}: the scores would overwrite the rows that they are for; choose another --out")
    if "score" in keep:
        raise UserError("--keep: the column 'score' would be there twice")
    tables = _beside(iter(scores), files, keep, options) if keep else (pa.table({"score": score}) for score in scores)
    draft = out.with_name(f".{out.name}.{uuid4().hex}")
    try:
        first = next(tables, None) or pa.table({name: pa.array([], "str") for name in keep} | {"score": np.empty(0)})
        out.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            cleanup.callback(draft.unlink, missing_ok=True)
            with pq.ParquetWriter(draft, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write_table(table.cast(first.schema))
            draft.replace(out)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"--keep: a column's type differs between the files: {error}") from error
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror or error}") from error


def _beside(
    scores: Iterator[Array], files: Sequence[File | InMemory], keep: Sequence[str], options: Source
) -> Iterator[pa.Table]:
    """The kept columns are read on their own, untouched, and in chunks that needn't match the scores'."""
    ready = np.empty(0)
    for chunk in read(files, keep, options):
        while len(ready) < len(chunk.rows):
            ready = np.append(ready, next(scores))
        yield pa.table(chunk.rows).append_column("score", pa.array(ready[: len(chunk.rows)]))
        ready = ready[len(chunk.rows) :]
