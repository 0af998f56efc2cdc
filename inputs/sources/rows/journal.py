"""The record of finished work, from which a killed `prepare` goes on with any number of workers."""

from contextlib import suppress
from pathlib import Path
from typing import Self
from uuid import uuid4

import numpy as np
from pydantic import BaseModel, ValidationError

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.dictionary import Dictionary
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.tally import Tally, append_tally
from dinrec.inputs.samples import Array
from dinrec.inputs.sources.rows.pieces import Piece


class SavedDictionaries(BaseModel):
    """A worker's dictionaries of all features, in one file. After each tally come its keys' codes."""

    file: str
    tallies: dict[str, Tally]
    unhashed: dict[str, Tally]

    @classmethod
    def write(cls, dictionaries: dict[str, Dictionary], schema: Schema, scratch: Path) -> Self:
        path, tallies, unhashed = scratch / f"{uuid4().hex}.dictionaries", {}, {}
        for name, dictionary in dictionaries.items():
            tallies[name], codes = append_tally(path, dictionary.keys, dictionary.counts, schema.features[name].hash)
            with path.open("ab") as file:
                file.write(codes.astype("<i4").data)
            if dictionary.unhashed is not None:
                unhashed[name], _ = append_tally(path, dictionary.unhashed, None, None)
        return cls(file=path.name, tallies=tallies, unhashed=unhashed)

    def table_rows(self, encoding: Encoding, scratch: Path) -> dict[str, Array]:
        """For each feature, the row of each code."""
        rows = {}
        for name, tally in self.tallies.items():
            rows[name] = np.empty(tally.size, np.int32)
            codes = np.fromfile(scratch / self.file, "<i4", tally.size, offset=tally.end)
            rows[name][codes] = encoding.vocabularies[name].rows(tally.keys(scratch))
        return rows


class Read(BaseModel):
    """Whole tasks that have been read. A line of a journal is one, and so is the sum of all lines."""

    tasks: list[int] = []
    pieces: list[Piece] = []
    dictionaries: dict[str, SavedDictionaries] = {}
    """By the name that pieces know them by. A later line has them again, grown."""
    findings: list[tuple[int, Finding]] = []
    """Each with its task."""

    def add(self, later: "Read") -> None:
        self.tasks += later.tasks
        self.pieces += later.pieces
        self.dictionaries |= later.dictionaries
        self.findings += later.findings


class Journal:
    """Each worker of each start appends to a file of its own."""

    def __init__(self, scratch: Path, split: str) -> None:
        self._scratch, self._split = scratch, split
        self._mine = scratch / f"{uuid4().hex}.{split}.journal"

    def append(self, read: Read) -> None:
        with self._mine.open("a") as file:
            file.write(read.model_dump_json() + "\n")

    def so_far(self) -> Read:
        total = Read()
        for path in self._scratch.glob(f"*.{self._split}.journal"):
            for line in path.read_bytes().splitlines():
                with suppress(ValidationError):  # a kill may cut the last line
                    total.add(Read.model_validate_json(line))
        return total
