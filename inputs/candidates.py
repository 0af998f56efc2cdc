"""Rows to score, through the encoding that training used."""

from collections.abc import Iterator, Sequence

from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.events.log import EventLog
from dinrec.inputs.parsing import parse_files
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.samples import Samples


def encoded(
    files: Sequence[File | InMemory], schema: Schema, encoding: Encoding, *, labelled: bool
) -> Iterator[Samples]:
    """Impression rows, or for a job on an event log rows of a user and an item."""
    if schema.events:
        return EventLog(schema, encoding).candidates(files, labelled=labelled)
    return ahead(encoding.encode, parse_files(files, schema, labelled=labelled))
