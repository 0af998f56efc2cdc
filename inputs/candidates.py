"""Rows to score, through the encoding that training used."""

from collections.abc import Iterator, Sequence

from dinrec.inputs.checks.suites import check_evaluated, check_scored
from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.events.log import EventLog
from dinrec.inputs.parsing import Parsed, parse_files
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.samples import Samples


def encoded(
    files: Sequence[File | InMemory], schema: Schema, encoding: Encoding, *, labelled: bool
) -> Iterator[Samples]:
    """Impression rows, or for a job on an event log rows of a user and an item."""

    def encode(parsed: Parsed) -> Samples:
        check_scored(parsed, schema, encoding)
        return encoding.encode(parsed)

    if schema.events:
        chunks = EventLog(schema, encoding).candidates(files, labelled=labelled)
    else:
        chunks = ahead(encode, parse_files(files, schema, labelled=labelled))
    return check_evaluated(chunks, schema) if labelled else chunks
