"""Cutting a split's files into tasks of about one size, and sharing those out among the workers."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.parquet import ParquetReader
from dinrec.inputs.reading.stream import in_reading_order, opened

TASK_BYTES = 8 << 20
_MOST_TASKS_IN_A_FILE = 256
"""Each of them reads the file's whole footer."""

Task = list[File]
"""Small files, or some row groups of a large one. A text file is never cut, since a quote may span any lines."""


def plan_tasks(files: Sequence[File], columns: Sequence[str], options: SourceConfig) -> list[Task]:
    """In the order of the rows. They don't depend on the number of workers."""
    tasks: list[Task] = []
    room = 0
    for file in in_reading_order(files, options):
        for part in _parts(file, columns, options):
            if part.size > room:
                tasks.append([])
                room = TASK_BYTES
            tasks[-1].append(part)
            room -= part.size
    return tasks


def share_out(tasks: dict[int, Task], workers: int) -> list[list[int]]:
    """Each worker's tasks, in order. The largest go first, each to the worker that has least."""
    sizes = {number: sum(file.size for file in task) for number, task in tasks.items()}
    loads, shares = [(0, rank) for rank in range(workers)], [list[int]() for _ in range(workers)]
    for number in sorted(sizes, key=lambda number: -sizes[number]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[number], rank))
        shares[rank].append(number)
    return [sorted(share) for share in shares]


def _parts(file: File, columns: Sequence[str], options: SourceConfig) -> Iterator[File]:
    if file.size > TASK_BYTES and file.is_plain_parquet():
        with opened(file, columns, options) as reader:
            assert isinstance(reader, ParquetReader)
            parts = reader.parts(max(TASK_BYTES, file.size // _MOST_TASKS_IN_A_FILE))
        yield from (replace(file, part=part) for part in parts)
    else:
        yield file
