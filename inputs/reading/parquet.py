"""Files and tables whose columns have types."""

from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.reading import chunk

_TABLE_ROWS = 16_384


class ParquetReader:
    def __init__(self, stream: IO[bytes]) -> None:
        # Without a buffer, a whole row group would be read at once.
        self._file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        self.names: list[str] = self._file.schema_arrow.names

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, None]]:
        meta, widest = self._file.metadata, 1.0
        for group in map(meta.row_group, range(meta.num_row_groups)):
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            widest = max(widest, values / max(group.num_rows, 1))
        for rows in self._file.iter_batches(
            max(1, int(chunk.CHUNK_VALUES / widest)), columns=columns, use_threads=False
        ):
            yield rows.select(columns), None


class TableReader:
    def __init__(self, table: pa.Table) -> None:
        self._table, self.names = table, table.column_names

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, None]]:
        return ((rows, None) for rows in self._table.select(columns).to_batches(_TABLE_ROWS))
