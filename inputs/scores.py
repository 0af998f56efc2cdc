"""Writing predictions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.files import File, InMemory

_SCORES = pa.schema({"score": pa.float64()})


@contextmanager
def writing_scores(out: Path, sources: Sequence[File | InMemory]) -> Iterator[Callable[[pa.Table], None]]:
    """A Parquet file that takes the place of `out` only once it is whole."""
    if out.exists() and any(Path(file.path).exists() and out.samefile(file.path) for file in sources):
        raise UserError(f"{out}: the scores would overwrite the rows that they are for; choose another --out")
    draft = out.with_name(f".{out.name}.{uuid4().hex}")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with pq.ParquetWriter(draft, _SCORES) as writer:
                yield writer.write_table
            draft.replace(out)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(f"{out}: can't be written: {error.strerror or error}") from error
