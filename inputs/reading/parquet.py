"""Files and tables whose columns have types."""

from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.reading import chunk
from dinrec.inputs.reading.files import RowGroups

_TABLE_ROWS = 16_384


class ParquetReader:
    def __init__(self, stream: IO[bytes], part: RowGroups | None = None) -> None:
        # Without a buffer, a whole row group would be read at once.
        self._file = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        self._numbers = part.numbers if part else range(self._file.num_row_groups)
        self._groups = [self._file.metadata.row_group(number) for number in self._numbers]
        self.names: list[str] = self._file.schema_arrow.names
        self.rows: int = sum(group.num_rows for group in self._groups)

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, None]]:
        widest = 1.0
        for group in self._groups:
            values = sum(group.column(i).num_values for i in range(group.num_columns))
            widest = max(widest, values / max(group.num_rows, 1))
        size = max(1, int(chunk.CHUNK_VALUES / widest))
        for rows in self._file.iter_batches(size, list(self._numbers), columns, use_threads=False):
            yield rows.select(columns), None

    def parts(self, least_bytes: int) -> list[RowGroups]:
        """All its row groups, in runs of at least this size."""
        parts, first, first_row, rows, size = [], 0, 0, 0, 0
        for end, group in enumerate(self._groups, 1):
            rows += group.num_rows
            size += sum(group.column(i).total_compressed_size for i in range(group.num_columns))
            if size >= least_bytes or end == len(self._groups):
                parts.append(RowGroups(range(first, end), first_row, max(size, 1)))
                first, first_row, size = end, rows, 0
        return parts


class TableReader:
    def __init__(self, table: pa.Table) -> None:
        self._table, self.names = table, table.column_names

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, None]]:
        return ((rows, None) for rows in self._table.select(columns).to_batches(_TABLE_ROWS))
