"""The one pass over a split's files: each worker parses, checks, numbers and counts its tasks, into pieces."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from uuid import uuid4

from dinrec.inputs.checks.suites import check_chunk
from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.dictionary import Dictionary
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.moments import Moments
from dinrec.inputs.fields.parsing import Numbered, Parsed
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.ids import Ids
from dinrec.inputs.reading.integer_lists import integer_lists
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Samples
from dinrec.inputs.sources.rows.journal import Journal, Read, SavedDictionaries
from dinrec.inputs.sources.rows.parsing import RowFields, columns_of, parse_rows
from dinrec.inputs.sources.rows.pieces import Piece, edge_of, write_piece
from dinrec.inputs.sources.rows.tasks import Task, plan_tasks, share_out
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.flat import flatten
from dinrec.inputs.storage.sharing import sharing_histories
from dinrec.inputs.system.prefetch import in_background, prefetched
from dinrec.inputs.system.progress import ProgressLog

_MOST_KEYS = 4_000_000
"""In a worker's dictionaries, which then take about 250 MB. After that it begins new ones."""
_MOST_SAMPLES = 1 << 23
"""In one dictionary. Its counts are saved as float32, which is exact up to twice this."""
_LEAST_PIECE_BYTES, _MOST_PIECE_BYTES = 2 << 20, 32 << 20
_PIECES_WANTED = 4096
"""The shuffle frees the disk a piece at a time, so there should be many more than it has stretches."""
_LEAST_SECONDS_BETWEEN_LINES = 1.0
_WORK_PER_SAVING = 20
"""Saving the dictionaries for the journal may take one part in so many of the time."""


def read_split(schema: Schema, split: str, files: Sequence[File], draft: Draft, encoding: Encoding | None) -> Read:
    """What all workers have read, now and before. Held-out rows come with the training rows' `encoding`."""
    workers, journal = draft.workers, Journal(draft.scratch, split)
    tasks = workers.on_leader(lambda: plan_tasks(files, columns_of(schema, labelled=True), schema.source))
    total = workers.on_leader(journal.so_far)
    done = set(total.tasks)
    left = {number: task for number, task in enumerate(tasks) if number not in done}
    mine = {number: left[number] for number in share_out(left, workers.size)[workers.rank]}
    file_bytes = sum(file.size for task in tasks for file in task)
    piece_bytes = min(max(file_bytes // _PIECES_WANTED, _LEAST_PIECE_BYTES), _MOST_PIECE_BYTES)
    reader = _Reader(schema, split, draft, journal, encoding, piece_bytes)
    for part in draft.each_until_one_fails(partial(reader.read, mine)):
        total.add(part)
    if sorted(total.tasks) != list(range(len(tasks))):
        raise UserError(f"data.{split}: a worker of an earlier start was still at work. Run the same command again.")
    if not any(piece.has_weight for piece in total.pieces):
        raise UserError(f"data.{split}: {files[0].path} has no rows, or only rows of weight 0")
    total.pieces.sort(key=lambda piece: piece.task)
    total.findings.sort(key=lambda finding: finding[0])
    return total


class _Reader:
    """One worker's part."""

    def __init__(
        self, schema: Schema, split: str, draft: Draft, journal: Journal, encoding: Encoding | None, piece_bytes: int
    ) -> None:
        self._schema, self._split, self._draft, self._journal = schema, split, draft, journal
        self._encoding, self._piece_bytes = encoding, piece_bytes
        self._finished, self._unsaved = Read(), Read()
        self._waiting: list[Samples] = []
        """Numbered chunks that are too small for a piece so far."""
        self._waiting_bytes = 0
        self._next_line = time.monotonic() + _LEAST_SECONDS_BETWEEN_LINES
        self._begin_dictionaries()

    def read(self, tasks: dict[int, Task]) -> Read:
        workers = self._draft.workers
        files = [file for task in tasks.values() for file in task]
        task_of_file = [number for number, task in tasks.items() for _ in task]
        progress = ProgressLog(f"Reading data.{self._split}", workers.size, shown=workers.leads)
        chunks = read(files, columns_of(self._schema, labelled=True), self._schema.source, progress=progress)
        unfinished = list(reversed(tasks))
        for file, fields in prefetched(self._parse, in_background(chunks)):
            self._draft.give_up_if_one_failed()
            while unfinished[-1] != task_of_file[file]:
                self._finish_task(unfinished.pop())
            self._add(fields, unfinished[-1])
        while unfinished:
            self._finish_task(unfinished.pop())
        self._write_line()
        self._dictionaries.clear()
        return self._finished

    def _parse(self, chunk: Chunk) -> tuple[int, RowFields]:
        """A training row of weight zero must change nothing, not even a count or a statistic."""
        fields = parse_rows(replace(chunk, quick_lists=integer_lists), self._schema, labelled=True)
        return chunk.file_number, fields if self._encoding else fields.with_weight()

    def _number(self, feature: str, columns: Sequence[Ids]) -> Numbered:
        return self._dictionaries[feature].number(columns)

    def _add(self, fields: RowFields, task: int) -> None:
        if not fields.rows:
            return
        samples = fields.gather(self._schema, self._number).samples
        self._waiting.append(samples)
        self._waiting_bytes += _nbytes(samples)
        if self._waiting_bytes >= self._piece_bytes:
            self._write_pieces(task)

    def _finish_task(self, task: int) -> None:
        self._write_pieces(task)
        self._unsaved.tasks.append(task)
        if time.monotonic() >= self._next_line:
            self._write_line()

    def _write_pieces(self, task: int) -> None:
        if not self._waiting:
            return
        assert self._schema.data
        samples, share = Samples.concatenate(self._waiting), self._schema.data.share_histories
        self._waiting, self._waiting_bytes = [], 0
        parsed = Parsed(samples, {name: dictionary.keys for name, dictionary in self._dictionaries.items()}, {})
        findings = check_chunk(parsed, self._schema, f"data.{self._split}", self._encoding)
        self._unsaved.findings += [(task, finding) for finding in findings]
        for name, dictionary in self._dictionaries.items():
            dictionary.count(samples, name)
        samples = sharing_histories(samples) if share else samples
        rows = -(-len(samples) // max(1, round(_nbytes(samples) / self._piece_bytes)))
        for start in range(0, len(samples), rows):
            self._write_piece(parsed._replace(samples=samples.between(start, start + rows)), task, share)
        dictionaries = self._dictionaries.values()
        if sum(map(len, dictionaries)) >= _MOST_KEYS or max(each.samples for each in dictionaries) >= _MOST_SAMPLES:
            self._save_dictionaries()
            self._begin_dictionaries()

    def _write_piece(self, parsed: Parsed, task: int, share: bool) -> None:
        samples = parsed.samples
        piece = Piece(
            file=f"{uuid4().hex}.piece",
            task=task,
            dictionary=self._dictionary_name,
            rows=len(samples),
            has_weight=bool(samples.weight.any()),
            moments=Moments.of(samples.numbers),
            first=edge_of(parsed, 0, share),
            last=edge_of(parsed, samples.owner[-1], share),
        )
        write_piece(samples, self._draft.scratch / piece.file)
        self._unsaved.pieces.append(piece)

    def _begin_dictionaries(self) -> None:
        self._dictionary_name = uuid4().hex
        features = self._schema.named("id", "bag")
        self._dictionaries = {name: Dictionary(self._schema.features[name].hash) for name in features}

    def _save_dictionaries(self) -> None:
        saved = SavedDictionaries.write(self._dictionaries, self._schema, self._draft.scratch)
        self._unsaved.dictionaries[self._dictionary_name] = saved

    def _write_line(self) -> None:
        """Between tasks, so that the saved counts are those of whole tasks."""
        if not self._unsaved.tasks:
            return
        began = time.monotonic()
        if self._unsaved.pieces and self._unsaved.pieces[-1].dictionary == self._dictionary_name:
            self._save_dictionaries()
        self._draft.settle()
        self._journal.append(self._unsaved)
        for name in self._unsaved.dictionaries.keys() & self._finished.dictionaries.keys():
            (self._draft.scratch / self._finished.dictionaries[name].file).unlink()
        self._finished.add(self._unsaved)
        self._unsaved = Read()
        now = time.monotonic()
        self._next_line = now + max(_LEAST_SECONDS_BETWEEN_LINES, _WORK_PER_SAVING * (now - began))


def _nbytes(samples: Samples) -> int:
    return sum(array.nbytes for array in flatten(samples).values())
